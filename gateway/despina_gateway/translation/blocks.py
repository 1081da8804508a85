"""What Responses and Messages share: one reply, made of blocks that open, grow and close."""

import json
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from despina.errors import invalid
from despina.protocol.dialects import names_of_option, offer
from despina.protocol.events import Delta, Done, ScoredToken, Statistics, ToolCallDelta
from despina_gateway.translation.bodies import GenerationBody
from despina_gateway.translation.replies import Progress, Translation

BlockKind = Literal["reasoning", "text", "tool_call"]

_REPORTING_OPTIONS = (
    "calculate_loss",
    "gen_timeline",
    "logprobs",
    "prompt_logprobs",
    "return_choice_probs",
    "return_cum_log_probs",
    "return_progress",
    "return_softmax_probs",
    "return_timings",
    "return_token_ids",
    "routed_experts_prompt_start",
)
#: Members of a replayed block or item that say nothing to a model.
_OPAQUE = ("id", "call_id", "tool_use_id", "cache_control", "caller", "signature", "fingerprint")
#: Members whose keys are a tool's own, so that an `id` in them means something.
_VERBATIM = ("input", "input_schema")


def readable(record: dict[str, Any]) -> str:
    """A part of a conversation that no chat template has a place for, as text."""
    return json.dumps(_without_opaque(record), ensure_ascii=False)


def _without_opaque(value: Any) -> Any:
    match value:
        case {"type": "base64"}:
            return "(binary)"
        case dict():
            return {
                name: member if name in _VERBATIM else _without_opaque(member)
                for name, member in value.items()
                if name not in _OPAQUE and not name.startswith("encrypted_")
            }
        case list():
            return list(map(_without_opaque, value))
    return value


class BlocksBody(GenerationBody):
    UNSUPPORTED: ClassVar = GenerationBody.UNSUPPORTED | dict.fromkeys(
        [*_REPORTING_OPTIONS, "response_format"], "it belongs to /v1/chat/completions"
    )

    def translate(self, options: dict[str, Any]) -> None:
        fixed = dict.fromkeys(names_of_option("n"), 1) | {"return_incremental": True}
        for name, only in fixed.items():
            if options.get(name, only) != only:
                raise invalid(f"'{name}' is not supported here: use /v1/chat/completions.", name)


def offer_penalty_window(options: dict[str, Any]) -> None:
    """In Ollama and llama-server, a penalty sees the last 64 tokens unless told otherwise."""
    penalties = (*names_of_option("repetition_penalty"), "frequency_penalty", "presence_penalty")
    if not options.keys().isdisjoint(penalties):
        offer(options, "repeat_last_n", 64)


@dataclass
class ReplyBlock:
    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The thinking, the text, or a tool call's arguments."""
        return "".join(self.pieces)


class BlocksTranslation(Translation):
    statistics: Statistics
    last_delta: Delta

    def __init__(self, stream: bool) -> None:
        super().__init__(stream)
        self.open_block: ReplyBlock | None = None
        self._num_blocks = 0
        # Of tokens whose text is still held back.
        self._early_logprobs: list[ScoredToken] = []

    @abstractmethod
    def opened(self, block: ReplyBlock) -> None: ...

    @abstractmethod
    def grew(self, block: ReplyBlock, piece: str, logprobs: list[ScoredToken]) -> None: ...

    @abstractmethod
    def closed(self, block: ReplyBlock, cut_short: bool) -> None: ...

    def feed(self, prompt_index: int, event: Progress) -> None:
        if isinstance(event, Delta):
            self._add_delta(event)
        elif isinstance(event, Done):
            self.statistics = event.statistics
            if not self._num_blocks:
                self._open("text")  # Clients read the first block without looking.
            self._close(cut_short=self.last_delta.finish_reason == "length")

    def _add_delta(self, delta: Delta) -> None:
        self.last_delta = delta
        calls = delta.tool_calls or []
        if calls and calls[0].id is None:
            self._add_call(calls[0])  # The open call ends before whatever else is new.
            calls = calls[1:]
        if delta.reasoning:
            self._add("reasoning", delta.reasoning, [])
        if delta.text:
            self._add("text", delta.text, self._early_logprobs + (delta.logprobs or []))
        for call in calls:
            self._add_call(call)
        if delta.reasoning or delta.text or delta.tool_calls:
            self._early_logprobs = []
        else:
            self._early_logprobs += delta.logprobs or []

    def _add_call(self, call: ToolCallDelta) -> None:
        if call.id is not None:
            self._open("tool_call", call.id, call.name or "")
        if call.arguments:
            self._add("tool_call", call.arguments, [])

    def _add(self, kind: BlockKind, piece: str, logprobs: list[ScoredToken]) -> None:
        block = (
            self.open_block
            if self.open_block and self.open_block.kind == kind
            else self._open(kind)
        )
        block.pieces.append(piece)
        block.logprobs += logprobs
        self.grew(block, piece, logprobs)

    def _open(self, kind: BlockKind, call_id: str = "", name: str = "") -> ReplyBlock:
        self._close(cut_short=False)
        self.open_block = ReplyBlock(kind, self._num_blocks, call_id, name)
        self._num_blocks += 1
        self.opened(self.open_block)
        return self.open_block

    def _close(self, cut_short: bool) -> None:
        if self.open_block:
            self.closed(self.open_block, cut_short)
            self.open_block = None
