"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import math
from collections.abc import Callable
from html import escape
from typing import Any, ClassVar, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from despina.errors import RequestError, invalid
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Delta, Done
from despina.protocol.limits import MAX_AUDIO_BYTES
from despina.protocol.speech import LANGUAGES, Audio, Heard, Segment
from despina_gateway.api.openapi import documented
from despina_gateway.errors import openai_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.bodies import GenerationBody
from despina_gateway.translation.forms import FORM_TYPE, read_form
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import Omitted, Progress, Translation

Task = Literal["transcribe", "translate"]

_NO_SPEAKERS = "Whisper does not tell speakers apart"


class TranscriptionForm(GenerationBody):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | {
        "include": "verbose_json has each segment's avg_logprob",
        "known_speaker_names": _NO_SPEAKERS,
        "known_speaker_references": _NO_SPEAKERS,
    }

    file: bytes = Field(strict=True)
    language: str | None = Field(None, max_length=64, description="Unset: it is detected.")
    prompt: str = Field("", description="Text that went before, with names as they are spelled.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(["segment"])
    chunking_strategy: Literal["auto"] = "auto"

    @property
    def has_times(self) -> bool:
        return self.response_format not in ("json", "text")

    def translate(self, options: dict[str, Any]) -> None:
        if self.stream and self.has_times:
            raise invalid("A stream is only text. Set response_format to json.", "response_format")

    def call(self, task: Task) -> GenerationRequest:
        audio = Audio(data=self.file, task=task, language=self.language, timestamps=self.has_times)
        return GenerationRequest(prompt=self.prompt, audio=audio, options=self.options)


class Duration(BaseModel):
    type: Literal["duration"] = "duration"
    seconds: int


class TranscriptionReply(BaseModel):
    """`verbose_json` has all the fields."""

    task: Omitted[Task] = None
    language: Omitted[str] = None
    duration: Omitted[float] = None
    text: str
    segments: Omitted[list[Segment]] = None
    usage: Duration


class _Reply(Translation):
    def __init__(self, form: TranscriptionForm, task: Task) -> None:
        super().__init__(form.stream)
        self._format, self._task = form.response_format, task
        self._texts: list[str] = []
        self._segments: list[Segment] = []
        self._heard = Heard(language=None, seconds=0)

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        pass

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, Delta) and event.segments:
            self._texts.append(event.text)
            self._segments += event.segments
            self.emit({"type": "transcript.text.delta", "delta": event.text})
        elif isinstance(event, Done) and event.heard:
            self._heard = event.heard

    async def finish(self) -> None:
        self.emit({"type": "transcript.text.done", "text": "".join(self._texts)})
        self.emit(b"[DONE]")

    def fail(self, error: RequestError) -> None:
        self.emit(openai_error(error))

    def whole(self) -> TranscriptionReply:
        seconds, code = self._heard.seconds, self._heard.language or ""
        reply = TranscriptionReply(
            text="".join(self._texts), usage=Duration(seconds=math.ceil(seconds))
        )
        if self._format == "verbose_json":
            reply.task, reply.language = self._task, LANGUAGES.get(code, code)
            reply.duration, reply.segments = seconds, self._segments
        return reply

    def response(self) -> web.Response:
        match self._format:
            case "text":
                return web.Response(text="".join(self._texts) + "\n")
            case "srt":
                return web.Response(text=subrip(self._segments))
            case "vtt":
                return web.Response(text=web_vtt(self._segments), content_type="text/vtt")
        return super().response()


def subrip(segments: list[Segment]) -> str:
    cues = (_cue(each, ",", lambda text: text.replace("-->", "->")) for each in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, start=1))


def web_vtt(segments: list[Segment]) -> str:
    cues = (_cue(each, ".", lambda text: escape(text, quote=False)) for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _cue(segment: Segment, decimal_mark: str, as_text: Callable[[str], str]) -> str:
    def clock(seconds: float) -> str:
        whole, ms = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{ms:03}"

    # A blank line would end the cue.
    line = as_text(" ".join(segment.text.split()))
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{line}\n\n"


async def _serve(request: web.Request, task: Task) -> web.StreamResponse:
    form = await read_form(request, TranscriptionForm, MAX_AUDIO_BYTES)
    return await relay(request, form, [form.call(task)], _Reply(form, task))


@documented(body=TranscriptionForm, body_type=FORM_TYPE, reply=TranscriptionReply, streams=True)
async def create_transcription(request: web.Request) -> web.StreamResponse:
    """Writes down a recording, in its own language."""
    return await _serve(request, "transcribe")


@documented(body=TranscriptionForm, body_type=FORM_TYPE, reply=TranscriptionReply, streams=True)
async def create_translation(request: web.Request) -> web.StreamResponse:
    """Writes down a recording, in English."""
    return await _serve(request, "translate")


routes = [
    web.post("/v1/audio/transcriptions", create_transcription),
    web.post("/v1/audio/translations", create_translation),
]
