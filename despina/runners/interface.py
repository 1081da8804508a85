"""All that the engine and the serving layer know of a runner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from despina.kv_cache.connector import Bytes
from despina.kv_cache.spec import KvStorage
from despina.protocol.step import DraftPlan, DraftRow, StepPlan, StepResult

_PIECE_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True)
class RunnerInfo:
    name: str
    #: The width of the logits, which may exceed the tokenizer's vocabulary.
    num_logits: int
    #: The width of the hidden states, or None if the graph does not give them.
    hidden_size: int | None
    kv_cache_dtype: str
    adapters: tuple[str, ...] = ()
    #: False where extra tokens in a step cost so much that drafts would only slow it down.
    verifies_cheaply: bool = True
    #: About this many tokens' arithmetic takes as long as reading the weights, as any step must.
    cheap_tokens: int = 8
    #: The size of one row of a step's `routed_experts`, or 0 if it gives none.
    route_bytes: int = 0
    #: In memory. 0 where another Triton model holds them.
    weights_bytes: int = 0
    #: In a pipeline, how many layers each stage has.
    stage_layers: tuple[int, ...] = ()
    #: It is built to add a token's numbers in one order, whatever else is in the batch.
    has_fixed_order: bool = True
    #: It can put an image's rows in the place of tokens.
    takes_embeds: bool = False
    #: The positions before this one are for an encoder's rows, and give no logits.
    text_start: int = 0
    #: Another Triton model runs the graph. That cannot be called while this one loads, or unloaded.
    is_remote: bool = False
    #: It is a `DraftingRunner`.
    has_draft_head: bool = False


@dataclass(frozen=True, slots=True)
class PortableKv:
    """A pool whose blocks mean the same to another decoder with the same fingerprint."""

    #: For each group, a row of bytes for each block.
    pools: list[Bytes]
    #: Of an adapter, or with None of the base model. The first call samples every stored tensor.
    fingerprint: Callable[[str | None], str]
    #: Reads every weight, so it also tells apart models that differ in one expert or one token.
    full_digest: Callable[[], bytes]

    def blocks_per_piece(self, group: int) -> int:
        return max(1, _PIECE_BYTES // int(self.pools[group].shape[1]))


class Runner(Protocol):
    @property
    def info(self) -> RunnerInfo: ...

    @property
    def kv(self) -> KvStorage: ...

    def run(self, plan: StepPlan) -> StepResult:
        """Writes the spans' KV and state into their blocks, and returns the wanted rows."""

    def unload(self) -> None:
        """Gives back the memory of the weights. Nothing can run until `load`."""

    def load(self) -> None: ...

    def portable_kv(self) -> PortableKv | None:
        """None if its blocks cannot be stored, or sent to another decoder."""

    def describe_setup(self) -> str | None:
        """Changes with the files, the settings, the code and the CPU. None if it cannot tell."""


class DraftingRunner(Runner, Protocol):
    def draft(self, plan: DraftPlan) -> list[DraftRow]:
        """Runs the draft head. It writes to the spans' slots, but not what the model reads."""


@runtime_checkable
class PipelinedRunner(Runner, Protocol):
    @property
    def is_broken(self) -> bool:
        """A stage is lost, and every step will fail."""

    def submit(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Starts a step, and gives a call that waits for its result.

        Any later step finds this one's blocks written, or else fails.
        """
