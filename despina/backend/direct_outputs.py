"""A direct caller's reply: events in, output tensors out."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.backend.direct_inputs import DirectRequest
from despina.protocol.events import (
    Accepted,
    Delta,
    Done,
    GenerationEvent,
    PromptScores,
    ScoredToken,
    fold,
    ranked_logprobs,
)

Outputs = dict[str, NDArray[Any]]


class DirectReply:
    """Gathers events until `take` makes them one response, with an entry for every choice."""

    def __init__(self, direct: DirectRequest) -> None:
        self._options = direct.request.options
        self._wanted = direct.wanted
        self._has_audio = direct.request.audio is not None
        self._prefix = ""
        self._num_input_tokens = 0
        self._said_once: Outputs = {}
        self._deltas: list[list[Delta]] = [[] for _ in range(self._options.n)]
        self._latest = [Delta(type="delta", id="", cumulative_logprob=0)] * self._options.n

    @property
    def has_deltas(self) -> bool:
        return any(self._deltas)

    def add(self, event: GenerationEvent) -> None:
        match event:
            case Accepted():
                self._prefix = event.prompt_text or ""
                self._num_input_tokens = event.prompt_tokens
                if event.prompt_token_ids is not None:
                    self._said_once["prompt_token_ids"] = np.array(event.prompt_token_ids, np.int32)
            case PromptScores():
                self._said_once["prompt_logprobs"] = _strings([_logprobs_json(event.tokens)])
            case Delta():
                self._deltas[event.choice].append(event)
                self._latest[event.choice] = event
            case Done():
                self._said_once["statistics"] = _strings([event.statistics.model_dump_json()])
                if event.heard:
                    self._said_once["language"] = _strings([event.heard.language or ""])
                if event.loss is not None:
                    self._said_once["loss"] = np.array(event.loss, np.float32)
                if event.choice_probs is not None:
                    self._said_once["choice_probs"] = _strings([json.dumps(event.choice_probs)])
                if event.timeline is not None:
                    self._said_once["timeline"] = _strings([json.dumps(event.timeline)])

    def take(self) -> Outputs:
        choices = [self._fold(choice) for choice in range(self._options.n)]
        outputs = {**self._by_choice(choices), **self._by_token(), **self._said_once}
        self._deltas, self._said_once = [[] for _ in self._deltas], {}
        return outputs

    def _fold(self, choice: int) -> Delta:
        """What a choice's latest delta said of its state stays true while it says nothing."""
        latest = self._latest[choice]
        state = latest.model_dump(include={"type", "id", "finish_reason", "cumulative_logprob"})
        folded = fold(self._deltas[choice] or [Delta(**state)])
        if not self._options.return_incremental:
            folded.text = latest.text
        return folded

    def _by_choice(self, choices: list[Delta]) -> Outputs:
        options, wanted = self._options, self._wanted
        outputs = {"text_output": _strings(self._prefix + choice.text for choice in choices)}
        if any(choice.reasoning for choice in choices):
            outputs["reasoning_output"] = _strings(choice.reasoning for choice in choices)
        if self._has_audio:
            segments = [each.model_dump() for each in choices[0].segments or []]
            outputs["segments"] = _strings([json.dumps(segments)])
        if options.tools:
            outputs["tool_calls"] = _strings(map(_tool_calls_json, choices))
        if "finish_reason" in wanted:
            # vLLM's backend writes "None" for a choice that goes on.
            outputs["finish_reason"] = _strings(str(choice.finish_reason) for choice in choices)
        if options.return_cum_log_probs:
            sums = [choice.cumulative_logprob for choice in choices]
            outputs["cumulative_logprob"] = np.array(sums, np.float32)
        if any(choice.routed_experts for choice in choices):
            outputs["routed_experts"] = _strings(choice.routed_experts or "" for choice in choices)
        if "logprobs" in wanted:
            outputs["logprobs"] = _strings(
                "null" if options.logprobs is None else _logprobs_json(choice.logprobs or [])
                for choice in choices
            )
        if "num_input_tokens" in wanted:
            outputs["num_input_tokens"] = np.array([self._num_input_tokens], np.uint32)
        if "num_output_tokens" in wanted:
            counts = [len(choice.token_ids) for choice in choices]
            outputs["num_output_tokens"] = np.array(counts, np.uint32)
        return outputs

    def _by_token(self) -> Outputs:
        """One row for each token: the first choice's, then the second's, and so on."""
        deltas = [delta for deltas in self._deltas for delta in deltas if delta.token_ids]
        if not deltas:
            return {}
        outputs: Outputs = {
            name: np.concatenate([delta.tensors[name] for delta in deltas if delta.tensors])
            for name in deltas[0].tensors or {}
        }
        if self._options.return_token_ids:
            token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
            outputs["output_ids"] = np.array(token_ids, np.int32)
        if self._options.return_softmax_probs:
            probs = [prob for delta in deltas for prob in delta.softmax_probs or []]
            outputs["softmax_probs"] = np.array(probs, np.float32)
        return outputs


def _strings(texts: Iterable[str]) -> NDArray[Any]:
    return np.array([text.encode() for text in texts], object)


def _logprobs_json(tokens: list[ScoredToken]) -> str:
    return json.dumps(ranked_logprobs(tokens), default=dict)


def _tool_calls_json(choice: Delta) -> str:
    return json.dumps([call.model_dump(exclude_none=True) for call in choice.tool_calls or []])
