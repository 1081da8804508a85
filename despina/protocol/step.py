"""What the engine asks of a runner in one step. The engine holds integers; runners own tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class PromptEmbeds:
    """Embeddings, such as an image's, that take the place of the tokens from `start` on."""

    start: int
    rows: Floats
    #: Equal for equal rows. It keeps apart the cached blocks of prompts with the same tokens.
    digest: bytes

    def within(self, start: int, end: int) -> "PromptEmbeds | None":
        """The part that lies in these positions."""
        first, last = max(start, self.start), min(end, self.start + len(self.rows))
        if first >= last:
            return None
        return PromptEmbeds(first, self.rows[first - self.start : last - self.start], self.digest)


def embeds_within(
    prompt_embeds: Sequence[PromptEmbeds], start: int, end: int
) -> list[PromptEmbeds]:
    return [part for embeds in prompt_embeds if (part := embeds.within(start, end))]


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's new tokens. The KV of positions before `start` is already in its blocks."""

    token_ids: Sequence[int]
    start: int
    #: Position p lives in slot `p % block_size` of block `block_table[p // block_size]`. Slots
    #: from `start` on may hold anything, such as rejected drafts or another request's leavings.
    block_table: Sequence[int]
    #: Logits are wanted for this many of the span's last tokens; 0 in the middle of a prompt.
    num_outputs: int
    adapter: str | None = None
    #: Each lies wholly inside the span. Their `start` is a position, like the span's own.
    prompt_embeds: Sequence[PromptEmbeds] = ()


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Running the same plan again, whole or a span at a time, gives the same result."""

    spans: Sequence[Span]
    wants_hidden_states: bool = False


@dataclass(frozen=True, slots=True)
class StepResult:
    """One row for each wanted output, in the spans' order. The engine may overwrite them."""

    logits: Floats
    hidden_states: Floats | None = None


@dataclass(frozen=True, slots=True)
class RunnerInfo:
    name: str
    #: The width of the logits, which may exceed the tokenizer's vocabulary.
    num_logits: int
    #: The width of the hidden states, or None if the graph does not give them.
    hidden_size: int | None
    block_size: int
    num_blocks: int
    block_bytes: int
    kv_cache_dtype: str
    adapters: tuple[str, ...] = ()
    #: False where extra tokens in a step cost so much that drafts would only slow it down.
    verifies_cheaply: bool = True
    #: About this many tokens' arithmetic takes as long as reading the weights, as any step must.
    cheap_tokens: int = 8


class Runner(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    def run(self, plan: StepPlan) -> StepResult:
        """Writes the spans' KV into the pool, and returns the wanted rows."""

    def copy_block(self, source: int, target: int) -> None:
        """Copies one block's KV in every layer, for a fork that is about to write to it."""
