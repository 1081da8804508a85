"""What a decoder graph takes and gives: a stored format, worked out once at import.

A decoder cannot ask Triton for another model's tensors, so it reads them from this file.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from despina.errors import SetupError
from despina.formats.imported import SIGNATURE_FILE

Array = NDArray[Any]
Role = Literal[
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
]


class RunnableGraph(Protocol):
    """A model that can be run: in this process, or by name in Triton."""

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]: ...


class GraphTensor(BaseModel, frozen=True):
    name: str
    #: NumPy's name for it.
    dtype: str
    #: None for an axis of any size.
    shape: tuple[int | None, ...]


class Past(BaseModel, frozen=True):
    """One layer's keys, or its values, as [batch, heads, tokens, head size]."""

    input: str
    output: str
    dtype: str
    num_heads: int
    head_size: int

    def tensor(self, name: str) -> GraphTensor:
        return GraphTensor(
            name=name, dtype=self.dtype, shape=(None, self.num_heads, None, self.head_size)
        )


class Signature(BaseModel, frozen=True):
    inputs: dict[Role, GraphTensor]
    past: list[Past] = []
    logits: GraphTensor
    num_logits: int
    hidden_states: GraphTensor | None = None
    max_batch_size: int | None = None

    @classmethod
    def read(cls, folder: Path) -> "Signature":
        path = folder / SIGNATURE_FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError) as error:
            raise SetupError(f"{path} is missing or damaged. Import the model again.") from error

    def write(self, folder: Path) -> None:
        (folder / SIGNATURE_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def without_cache(cls, num_logits: int) -> "Signature":
        """The signature of the logits model that stands beside a paged decoder."""
        shapes: dict[Role, tuple[int | None, ...]] = {
            "input_ids": (None, None),
            "attention_mask": (None, None),
            "position_ids": (None, None),
            "num_logits_to_keep": (1,),
        }
        return cls(
            inputs={
                role: GraphTensor(name=role, dtype="int64", shape=shapes[role]) for role in shapes
            },
            logits=GraphTensor(name="logits", dtype="float32", shape=(None, None, num_logits)),
            num_logits=num_logits,
        )

    @property
    def is_merged(self) -> bool:
        """Whether the graph has one branch for a prompt and another for later tokens."""
        return "use_cache_branch" in self.inputs

    def input_tensors(self) -> list[GraphTensor]:
        return [*self.inputs.values(), *(past.tensor(past.input) for past in self.past)]

    def output_tensors(self) -> list[GraphTensor]:
        hidden = [self.hidden_states] if self.hidden_states else []
        return [self.logits, *hidden, *(past.tensor(past.output) for past in self.past)]
