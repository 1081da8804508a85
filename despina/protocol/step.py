"""What the engine asks of a runner in one step. The engine holds integers; runners own tensors."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
#: For each token and layer, the ids of the experts that it was sent to.
Routes = NDArray[np.uint8 | np.uint16]

NO_BLOCK = -1
#: A block of state also has a log, of what up to this many further tokens did to it.
MAX_LOGGED = 4
LOGGED = -2


@dataclass(frozen=True, slots=True)
class PromptEmbeds:
    """Embeddings, such as an image's, that take the place of `length` tokens from `start` on."""

    start: int
    length: int
    #: Of what the rows are made from. It keeps apart cached blocks that have the same tokens.
    digest: bytes
    #: None until a step needs them. Those that the prefix cache covers are never made.
    rows: Floats | None = None
    #: Its tokens also see those after them, up to this position. No span may end among them.
    joint_end: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length

    def within(self, start: int, end: int) -> "PromptEmbeds | None":
        """The part that lies in these positions."""
        first, last = max(start, self.start), min(end, self.end)
        if first >= last:
            return None
        rows = None if self.rows is None else self.rows[first - self.start : last - self.start]
        return replace(self, start=first, length=last - first, rows=rows)


def joint_across(prompt_embeds: Sequence[PromptEmbeds], position: int) -> PromptEmbeds | None:
    """The one whose tokens would not all see each other if a span ended at `position`."""
    return next((each for each in prompt_embeds if each.start < position < each.joint_end), None)


def embeds_within(
    prompt_embeds: Sequence[PromptEmbeds], start: int, end: int
) -> list[PromptEmbeds]:
    """They are in order. Videos bring thousands, and the engine asks this of every block."""
    first = bisect_right(prompt_embeds, start, key=lambda each: each.end)
    last = bisect_left(prompt_embeds, end, key=lambda each: each.start)
    return [part for embeds in prompt_embeds[first:last] if (part := embeds.within(start, end))]


class Cuts(NamedTuple):
    """The positions from which a sequence that runs in isolation is computed in another way."""

    first_output: int
    prompt_end: int


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's new tokens. The KV of positions before `start` is already in its blocks."""

    token_ids: Sequence[int]
    start: int
    #: One for each group of layers. In an attention group's, position p lives in slot
    #: `p % block_size` of block `table[p // block_size]`, which is `NO_BLOCK` behind a window.
    #: Slots from `start` on may hold anything, such as rejected drafts or another's leavings.
    #: A recurrent group's has the block of the state before the span, and how many tokens of its
    #: log belong to that state. Then for each token it has the block for the state after it, or
    #: `LOGGED` for the log of the block before, or `NO_BLOCK` if that state is not kept.
    block_tables: Sequence[Sequence[int]]
    #: Logits are wanted for this many of the span's last tokens; 0 in the middle of a prompt.
    num_outputs: int
    adapter: str | None = None
    #: Each lies wholly inside the span. Their `start` is a position, like the span's own.
    prompt_embeds: Sequence[PromptEmbeds] = ()
    cuts: Cuts | None = None
    #: [positions, axes] from position 0, where rope does not turn a token by its own position.
    #: Later tokens count on from the last row.
    rope_positions: NDArray[np.int64] | None = None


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
    routed_experts: Routes | None = None


class DraftPlan(NamedTuple):
    """One pass of a draft head. Each span is one token, so many places after a sequence's last."""

    spans: Sequence[Span]
    depth: int
    #: The hidden states that the pass before gave. None at depth 0.
    own_rows: Floats | None
    #: Each sequence's, which show whether it keeps to the common tokens.
    latest_ids: Sequence[Sequence[int]]


class DraftRow(NamedTuple):
    logits: Floats
    #: The id that each logit is for. None if they count up from 0.
    token_ids: NDArray[np.int64] | None
    hidden_state: Floats
