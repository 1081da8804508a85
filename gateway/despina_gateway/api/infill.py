"""POST /infill: code completion in llama-server's shapes, which editors' plug-ins speak."""

import re
import time
from typing import Any, ClassVar, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from despina.errors import RequestError
from despina.protocol.calls import ContextFiles, GenerationRequest, Infill
from despina.protocol.dialects import offer
from despina.protocol.events import Delta, PromptProgress
from despina.protocol.options import UNLIMITED, Count
from despina_gateway.api.openapi import documented
from despina_gateway.errors import openai_error
from despina_gateway.generation import AcceptedGeneration
from despina_gateway.translation.blocks import BlocksBody, offer_penalty_window
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.choices import PromptCounts
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import Omitted, Progress, Translation


class InfillRequest(BlocksBody):
    SPELLINGS: ClassVar = {"suffix": "input_suffix"}

    input_prefix: str = Field("", description="The text before the cursor.")
    input_suffix: str = Field("", description="The text after the cursor.")
    input_extra: ContextFiles = Field([], description="Parts of other files, the oldest first.")
    prompt: str = Field("", description="Follows `input_prefix`: the start of the cursor's line.")
    n_indent: Count = Field(0, description="The reply ends before a line with less indentation.")
    t_max_predict_ms: int = Field(
        0, description="This long after its first token, the reply ends with its current line."
    )
    return_progress: bool = Field(False, description="Stream how much of the prompt is computed.")
    return_tokens: bool = Field(False, description="Fill `tokens` in a plain reply too.")
    response_fields: list[str] = Field(
        [], max_length=256, description="Return only these, such as `timings/prompt_n`."
    )

    def call(self) -> GenerationRequest:
        return GenerationRequest(
            prompt=self.input_prefix + self.prompt,
            infill=Infill(suffix=self.input_suffix, files=self.input_extra),
            options=self.options,
        )

    def translate(self, options: dict[str, Any]) -> None:
        super().translate(options)
        # A reply that is ended here never gets the decoder's statistics, so it counts on these.
        options["return_progress"] = True
        offer(options, "max_tokens", UNLIMITED)
        offer_penalty_window(options)


class InfillTimings(BaseModel):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float


class Infilled(BaseModel):
    """With `response_fields`, only those are there."""

    content: Omitted[str] = None
    tokens: Omitted[list[int]] = None
    stop: Omitted[bool] = Field(None, description="True in the last event.")
    model: Omitted[str] = None
    stop_type: Omitted[Literal["eos", "word", "limit"]] = None
    stopping_word: Omitted[str] = None
    truncated: Omitted[bool] = None
    tokens_evaluated: Omitted[int] = None
    tokens_predicted: Omitted[int] = None
    tokens_cached: Omitted[int] = None
    timings: Omitted[InfillTimings] = None
    prompt_progress: Omitted[PromptCounts] = None


class _Selection(BaseModel, extra="allow"):
    pass


class _InfillTranslation(Translation):
    def __init__(self, body: InfillRequest) -> None:
        super().__init__(body.stream)
        self._body = body
        self._model_id = ""
        self._progress = PromptCounts(total=0, cache=0, processed=0, time_ms=0)
        self._first_token_at = self._last_token_at = 0.0
        self._text = ""
        self._num_sent_chars = 0
        self._token_ids: list[int] = []
        self._last = Delta(type="delta", id="")

    def accept(self, prompt_index: int, generation: AcceptedGeneration) -> None:
        self._model_id = generation.model_id

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, PromptProgress):
            self._progress = PromptCounts(**dict(event))
            if self._body.return_progress:
                self.emit(Infilled(content="", stop=False, prompt_progress=self._progress))
        elif isinstance(event, Delta):
            self._last, self._last_token_at = event, time.monotonic()
            self._first_token_at = self._first_token_at or self._last_token_at
            self._token_ids += event.token_ids
            self._text += event.text
            self._end_at_line(len(self._text) - len(event.text))
            # A line's indentation waits, since the reply may yet end before that line.
            is_open = self._body.n_indent and not (event.finish_reason or self.has_enough)
            indent = re.search(r"(?<=\n)[ \t]*\Z", self._text) if is_open else None
            end = indent.start() if indent else len(self._text)
            content, self._num_sent_chars = self._text[self._num_sent_chars : end], end
            self.emit(Infilled(content=content, tokens=event.token_ids, stop=False))

    def _end_at_line(self, news_start: int) -> None:
        start = max(0, self._text.rfind("\n", 0, news_start))
        for line in re.finditer(r"\n([ \t]*)(?=[^ \t\r\n])", self._text[start:]):
            if len(line[1]) < self._body.n_indent:
                self._text, self.has_enough = self._text[: start + line.start(1)], True
                return
        is_late = 0 < self._body.t_max_predict_ms < self._predicted_ms
        if is_late and (line_end := self._text.find("\n", news_start)) >= 0:
            self._text, self.has_enough = self._text[: line_end + 1], True

    @property
    def _predicted_ms(self) -> float:
        return (self._last_token_at - self._first_token_at) * 1000

    async def finish(self) -> None:
        self.emit(self.whole())

    def fail(self, error: RequestError) -> None:
        self.emit(openai_error(error))

    def whole(self) -> BaseModel:
        progress, last, count = self._progress, self._last, len(self._token_ids)
        computed = progress.total - progress.cache
        is_cut = self.has_enough or last.finish_reason == "length"
        word = last.stop_reason if isinstance(last.stop_reason, str) and not is_cut else ""
        reply = Infilled(
            content="" if self.stream else self._text,
            tokens=self._token_ids if self._body.return_tokens and not self.stream else [],
            stop=True,
            model=self._model_id,
            stop_type="limit" if is_cut else "word" if word else "eos",
            stopping_word=word,
            truncated=False,
            tokens_evaluated=progress.total,
            tokens_predicted=count,
            tokens_cached=progress.total + max(0, count - 1),
            timings=InfillTimings(
                cache_n=progress.cache,
                prompt_n=computed,
                prompt_ms=progress.time_ms,
                prompt_per_second=_per_second(computed, progress.time_ms),
                predicted_n=count,
                predicted_ms=self._predicted_ms,
                predicted_per_second=_per_second(count - 1, self._predicted_ms),
            ),
        )
        if not self._body.response_fields:
            return reply
        fields = reply.model_dump()
        fields |= {f"timings/{name}": value for name, value in fields["timings"].items()}
        return _Selection(
            **{key: fields[key] for key in self._body.response_fields if key in fields}
        )


def _per_second(count: int, milliseconds: float) -> float:
    return 1000 * count / milliseconds if milliseconds else 0


@documented(body=InfillRequest, reply=Infilled, streams=True)
async def infill(request: web.Request) -> web.StreamResponse:
    """Writes the code between a prefix and a suffix, as llama-server's route of this name does."""
    body = await read_body(request, InfillRequest)
    return await relay(request, body, [body.call()], _InfillTranslation(body))


routes = [web.post("/infill", infill)]
