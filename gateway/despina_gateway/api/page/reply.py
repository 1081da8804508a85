"""POST /page/reply and /page/transcript: a reply as the page shows it."""

import time
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel

from despina.errors import RequestError
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import Delta, PromptProgress, fold
from despina.protocol.limits import MAX_AUDIO_BYTES
from despina_gateway.api.audio import TranscriptionForm
from despina_gateway.api.chat_completions import Messages
from despina_gateway.api.page.markdown import GrowingMarkdown
from despina_gateway.errors import openai_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.blocks import BlocksBody
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.forms import read_form
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import JsonLinesTranslation, Progress
from despina_gateway.translation.truncation import truncated

#: Parsing takes at most this share of a core from the model. Meanwhile tokens are held back.
_PARSING_SHARE = 0.02
#: The share is saved up for this long, so that loading a lexer does not halt the reply.
_SAVED_SECONDS = 15.0


class _PageRequest(BlocksBody):
    messages: Messages
    stream: Literal[True] = True

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        options["return_progress"] = True


class _PageTranslation(JsonLinesTranslation):
    """Each line has members for the page's record of the reply, or `added`, or `error`."""

    def __init__(self, num_left_out: int) -> None:
        super().__init__(stream=True)
        self._num_left_out = num_left_out
        self._markdown = GrowingMarkdown()
        self._held: list[Delta] = []
        self._hold_until = 0.0

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        progress = {"done": 0, "total": generation.accepted.prompt_tokens}
        self.emit({"model": generation.model_id, "leftOut": self._num_left_out, "read": progress})

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, PromptProgress):
            self.emit({"read": {"done": event.processed, "total": event.total}})
        elif isinstance(event, Delta):
            self._held.append(event)
            if event.finish_reason or time.monotonic() >= self._hold_until:
                self._emit_held()
            if event.finish_reason:
                self.emit({"isCut": event.finish_reason == "length"})

    async def finish(self) -> None:
        self.emit({"state": "done"})

    def fail(self, error: RequestError) -> None:
        self._emit_held()
        self.emit(openai_error(error))

    def fill_silence(self) -> None:
        self.emit({})

    def whole(self) -> BaseModel:
        raise NotImplementedError("The page always streams.")

    def _emit_held(self) -> None:
        if not self._held:
            return
        said, self._held = fold(self._held), []
        started_at = time.thread_time()
        first_block = self._markdown.add(said.text)
        self._hold_until = max(self._hold_until, time.monotonic() - _SAVED_SECONDS)
        self._hold_until += (time.thread_time() - started_at) / _PARSING_SHARE
        added = {"text": said.text, "thinking": said.reasoning, "tokens": len(said.token_ids)}
        blocks = {"firstBlock": first_block, "blocks": self._markdown.blocks[first_block:]}
        self.emit({"added": added | blocks})


async def reply(request: web.Request) -> web.StreamResponse:
    """Answers the chat page. It is internal, and changes with the page."""
    body = await read_body(request, _PageRequest)
    whole = GenerationRequest(messages=body.messages, options=body.options)
    call = await truncated(request, body.model, whole)
    num_left_out = len(body.messages) - len(call.messages or [])
    return await relay(request, body, [call], _PageTranslation(num_left_out))


async def transcript(request: web.Request) -> web.StreamResponse:
    """Writes down a recording for the chat page. It is internal, and changes with the page."""
    form = await read_form(request, TranscriptionForm, MAX_AUDIO_BYTES)
    return await relay(request, form, [form.call("transcribe")], _PageTranslation(num_left_out=0))
