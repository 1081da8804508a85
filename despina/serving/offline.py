"""A decoder outside Triton, which streams one reply or waits for many."""

import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from despina.errors import RequestError, invalid, refusing_invalid
from despina.protocol.calls import GenerationRequest, Origin
from despina.protocol.events import (
    Accepted,
    Delta,
    Done,
    Failed,
    FinishReason,
    GenerationEvent,
    PromptScores,
    RankedLogprobs,
    ToolCallDelta,
    fold,
    ranked_logprobs,
)
from despina.protocol.options import GenerationOptions
from despina.protocol.speech import Audio, Segment
from despina.runners.stock.signature import Array
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings

_T = TypeVar("_T")
#: Makes a request's result of its events.
_Conclude = Callable[[list[GenerationEvent], Done], _T]

#: What these ask for has no place in a `RequestOutput`,
_SERVER_OPTIONS = {"return_progress", "routed_experts_prompt_start"}
#: and what these do, none in a `CompletionOutput`.
_UNSTREAMED_OPTIONS = {
    *("calculate_loss", "gen_timeline", "prompt_logprobs", "return_choice_probs", "return_timings")
}


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice's reply, or a piece of it. A field is None unless an option asks for it."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    reasoning: str
    #: As in an assistant's message, so that they can be sent back in one.
    tool_calls: list[dict[str, Any]]
    logprobs: RankedLogprobs | None
    cumulative_logprob: float | None
    softmax_probs: list[float] | None
    logits: Array | None = None
    hidden_states: Array | None = None
    all_probs: Array | None = None


@dataclass(frozen=True, slots=True)
class RequestOutput:
    #: One for each of the `n` choices.
    outputs: list[CompletionOutput]
    prompt_token_ids: list[int]
    prompt_logprobs: RankedLogprobs | None
    choice_probs: dict[str, float] | None
    seed: int
    loss: list[float] | None
    timings: dict[str, Any] | None
    timeline: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class Transcript:
    text: str
    #: Its code. None if it was not given and nobody spoke.
    language: str | None
    seconds: float
    segments: list[Segment]


class OfflineDecoder:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        self._decoder = DecoderService(open_model(folder, settings), folder.name)
        # Enough to fill the next step too. The rest wait here, where they cost nothing.
        self._max_in_flight = min(2 * settings.max_num_seqs, settings.max_queue_depth)

    def complete(
        self, prompts: Sequence[dict[str, Any]], options: GenerationOptions
    ) -> list[RequestOutput]:
        """Each prompt is the fields of a `GenerationRequest`. One failure cancels the rest."""
        _refuse(options, _SERVER_OPTIONS, "needs a server")
        options = options.model_copy(update={"return_token_ids": True, "return_incremental": True})
        requests = [_request(index, fields, options) for index, fields in enumerate(prompts)]
        return self._run(requests, partial(_request_output, options=options))

    def transcribe(
        self, recordings: Iterable[Audio], prompt: str, options: GenerationOptions
    ) -> list[Transcript]:
        """A recording is taken only once there is room for it."""
        fields = ({"prompt": prompt, "audio": audio} for audio in recordings)
        return self._run((_request(*each, options) for each in enumerate(fields)), _transcript)

    def stream(
        self, prompt: dict[str, Any], options: GenerationOptions
    ) -> Iterator[CompletionOutput]:
        """A choice's tool calls come whole, on its last piece. Leaving early cancels the reply."""
        _refuse(options, _SERVER_OPTIONS, "needs a server")
        _refuse(options, _UNSTREAMED_OPTIONS, "is not streamed")
        calls: list[list[ToolCallDelta]] = [[] for _ in range(options.n)]
        stream = _Stream()
        try:
            self._decoder.generate(stream, "0", _request(0, prompt, options))
            while not isinstance(event := stream.events.get(), Done):
                if isinstance(event, Failed):
                    raise event.as_error()
                if isinstance(event, Delta):
                    calls[event.choice] += event.tool_calls or []
                    event.tool_calls = calls[event.choice] if event.finish_reason else None
                    yield _completion_output([event])
        finally:
            self._decoder.cancel_all(stream)

    def close(self) -> None:
        self._decoder.close()

    def _run(self, requests: Iterable[GenerationRequest], conclude: _Conclude[_T]) -> list[_T]:
        replies, count = _Replies(conclude), 0
        try:
            for request in requests:
                replies.wait_for(count + 1 - self._max_in_flight)
                self._decoder.generate(replies, str(count), request)
                count += 1
            replies.wait_for(count)
        finally:
            self._decoder.cancel_all(replies)
        return [replies.outputs[str(index)] for index in range(count)]


class _Stream:
    """The sink of one streamed request, which `max_tokens` bounds."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[GenerationEvent] = queue.SimpleQueue()

    def send(self, events: list[GenerationEvent]) -> None:
        for event in events:
            self.events.put(event)


class _Replies(Generic[_T]):
    """The sink of one call's requests."""

    def __init__(self, conclude: _Conclude[_T]) -> None:
        self._conclude = conclude
        self.outputs: dict[str, _T] = {}
        self._events: dict[str, list[GenerationEvent]] = {}
        self._endings: queue.SimpleQueue[Done | Failed] = queue.SimpleQueue()

    def send(self, events: list[GenerationEvent]) -> None:
        for event in events:
            # The caller sleeps until a request ends, and so leaves the GIL to the engine.
            if isinstance(event, Done | Failed):
                self._endings.put(event)
            else:
                self._events.setdefault(event.id, []).append(event)

    def wait_for(self, num_outputs: int) -> None:
        while len(self.outputs) < num_outputs:
            ending = self._endings.get()
            if isinstance(ending, Failed):
                raise RequestError(
                    ending.code, f"Prompt {ending.id}: {ending.message}", ending.param
                )
            events = self._events.pop(ending.id)
            self.outputs[ending.id] = self._conclude(events, ending)


def _refuse(options: GenerationOptions, names: set[str], reason: str) -> None:
    for name in options.model_dump(include=names, exclude_defaults=True):
        raise invalid(f"{name} {reason}. Leave it out.", name)


def _request(index: int, fields: dict[str, Any], options: GenerationOptions) -> GenerationRequest:
    origin = Origin(via="python", request_id=str(index))
    with refusing_invalid(f"Prompt {index}: "):
        return GenerationRequest(**fields, options=options, origin=origin)


def _request_output(
    events: list[GenerationEvent], done: Done, options: GenerationOptions
) -> RequestOutput:
    accepted = next(each for each in events if isinstance(each, Accepted))
    scores = next((each.tokens for each in events if isinstance(each, PromptScores)), None)
    by_choice: dict[int, list[Delta]] = {}
    for delta in (each for each in events if isinstance(each, Delta)):
        by_choice.setdefault(delta.choice, []).append(delta)
    return RequestOutput(
        outputs=[_completion_output(by_choice[choice]) for choice in sorted(by_choice)],
        prompt_token_ids=accepted.prompt_token_ids or [],
        prompt_logprobs=ranked_logprobs(scores) if scores else None,
        choice_probs=done.choice_probs,
        seed=accepted.seed,
        loss=done.loss,
        timings=done.statistics.model_dump() if options.return_timings else None,
        timeline=done.timeline,
    )


def _transcript(events: list[GenerationEvent], done: Done) -> Transcript:
    assert done.heard
    whole = fold([each for each in events if isinstance(each, Delta)])
    return Transcript(whole.text, done.heard.language, done.heard.seconds, whole.segments or [])


def _completion_output(deltas: list[Delta]) -> CompletionOutput:
    reply = fold(deltas)
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.tool_calls or []
    ]
    tensors = [delta.tensors for delta in deltas if delta.tensors]
    return CompletionOutput(
        index=reply.choice,
        text=reply.text,
        token_ids=reply.token_ids,
        finish_reason=reply.finish_reason,
        reasoning=reply.reasoning,
        tool_calls=calls,
        logprobs=ranked_logprobs(reply.logprobs) if reply.logprobs else None,
        cumulative_logprob=reply.cumulative_logprob,
        softmax_probs=reply.softmax_probs,
        **{
            name: np.concatenate([each[name] for each in tensors])
            for name in next(iter(tensors), {})
        },
    )
