"""A decoder outside Triton, which takes many requests and waits for all their replies."""

import queue
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from despina.errors import RequestError, explain, invalid
from despina.formats.manifest import Manifest
from despina.protocol.calls import GenerationRequest
from despina.protocol.events import (
    Accepted,
    Delta,
    Done,
    Failed,
    FinishReason,
    GenerationEvent,
    PromptScores,
    RankedLogprobs,
    fold,
    ranked_logprobs,
)
from despina.protocol.options import GenerationOptions
from despina.protocol.tensors import vision_name
from despina.runners.stock.signature import Array
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings

#: What these ask for has no place in a `RequestOutput`.
_SERVER_OPTIONS = (
    "calculate_loss",
    "gen_timeline",
    "global_request_id",
    "return_all_probs",
    "return_cum_log_probs",
    "return_hidden_states",
    "return_incremental",
    "return_logits",
    "return_progress",
    "return_softmax_probs",
    "return_timings",
    "routed_experts_prompt_start",
)


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    reasoning: str
    #: As in an assistant's message, so that they can be sent back in one.
    tool_calls: list[dict[str, Any]]
    logprobs: RankedLogprobs | None


@dataclass(frozen=True, slots=True)
class RequestOutput:
    #: One for each of the `n` choices.
    outputs: list[CompletionOutput]
    prompt_token_ids: list[int]
    prompt_logprobs: RankedLogprobs | None
    choice_probs: dict[str, float] | None
    seed: int


class OfflineDecoder:
    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        manifest = Manifest.read(folder)
        vision_folder = folder.parents[1] / vision_name(manifest.model_id) / "1"
        vision = _LocalVision(vision_folder, settings) if manifest.vision else None
        self._decoder = DecoderService(open_model(folder, settings, vision_model=vision))
        # Enough to fill the next step too. The rest wait here, where they cost nothing.
        self._max_in_flight = min(2 * settings.max_num_seqs, settings.max_queue_depth)

    def complete(
        self, prompts: Sequence[dict[str, Any]], options: GenerationOptions
    ) -> list[RequestOutput]:
        """Each prompt is the fields of a `GenerationRequest`. One failure cancels the rest."""
        for name in options.model_dump(include=set(_SERVER_OPTIONS), exclude_defaults=True):
            raise invalid(f"{name} needs a server. Leave it out.", name)
        options = options.model_copy(update={"return_token_ids": True})
        requests = [_request(index, fields, options) for index, fields in enumerate(prompts)]
        replies = _Replies()
        try:
            for index, request in enumerate(requests):
                replies.wait_for(index + 1 - self._max_in_flight)
                self._decoder.generate(replies, str(index), request)
            replies.wait_for(len(requests))
        finally:
            self._decoder.cancel_all(replies)
        return [replies.outputs[str(index)] for index in range(len(requests))]

    def close(self) -> None:
        self._decoder.close()


class _Replies:
    """The sink of one call's requests."""

    def __init__(self) -> None:
        self.outputs: dict[str, RequestOutput] = {}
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
                raise _of_prompt(ending.id, ending.as_error())
            self.outputs[ending.id] = _request_output(self._events.pop(ending.id), ending)


class _LocalVision:
    """Stands in for the Triton model that encodes tiles."""

    def __init__(self, folder: Path, settings: DecoderSettings) -> None:
        from despina.vision.tower import VisionTower

        self._runner = VisionTower(folder, settings)

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        [tile] = feeds["tiles"]
        return [self._runner.encode(tile)[None]]


def _request(index: int, fields: dict[str, Any], options: GenerationOptions) -> GenerationRequest:
    try:
        return GenerationRequest(**fields, options=options)
    except ValidationError as error:
        raise _of_prompt(str(index), explain(error)) from None


def _of_prompt(index: str, error: RequestError) -> RequestError:
    return RequestError(error.code, f"Prompt {index}: {error.message}", error.param)


def _request_output(events: list[GenerationEvent], done: Done) -> RequestOutput:
    accepted = next(each for each in events if isinstance(each, Accepted))
    scores = next((each.tokens for each in events if isinstance(each, PromptScores)), None)
    by_choice: dict[int, list[Delta]] = {}
    for delta in (each for each in events if isinstance(each, Delta)):
        by_choice.setdefault(delta.choice, []).append(delta)
    return RequestOutput(
        outputs=[_completion_output(fold(by_choice[choice])) for choice in sorted(by_choice)],
        prompt_token_ids=accepted.prompt_token_ids or [],
        prompt_logprobs=ranked_logprobs(scores) if scores else None,
        choice_probs=done.choice_probs,
        seed=accepted.seed,
    )


def _completion_output(reply: Delta) -> CompletionOutput:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.tool_calls or []
    ]
    logprobs = ranked_logprobs(reply.logprobs) if reply.logprobs else None
    return CompletionOutput(
        reply.text, reply.token_ids, reply.finish_reason, reply.reasoning, calls, logprobs
    )
