"""What the decoder and a later stage say to each other. Internal.

A stage connects to the decoder's master port and gets a `Challenge`. It sends a `Join`, which gets
a `Verdict`; each proves that its sender knows the pipeline's secret. That connection stays open,
and the stage sends a byte on it every second. When it ends or falls silent, each side gives the
other up.

Meanwhile the decoder calls the stage's Triton model. A request has a `StageCall` as JSON in its
`despina_call` tensor, and a step's hidden rows in `despina_rows`, in the safetensors format.
"""

import hmac
import socket
import time
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from despina.protocol.step import Span, StepPlan

#: A stage counts as lost after this much silence. It is less than a gateway's patience.
SILENT_SECONDS = 5.0

_MAX_LINE_BYTES = 2**16


class Challenge(BaseModel):
    nonce: str


class Join(BaseModel):
    """It names no host. The decoder calls the address that the connection came from."""

    stage: int
    triton_name: str
    grpc_port: int = Field(ge=1, le=65535)
    #: New for each join, and so is the key of its calls. So a call reaches only the very state
    #: that its caller has built.
    nonce: str
    proof: str
    memory_bytes: PositiveInt
    fingerprint: dict[str, str]


class Verdict(BaseModel):
    refusal: str | None
    #: Empty for a stage that has given none.
    proof: str = ""


def signed(secret: str, purpose: Literal["join", "verdict", "calls"], nonce: str) -> str:
    return hmac.new(secret.encode(), f"{purpose} {nonce}".encode(), "sha256").hexdigest()


def are_equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


class BlockEdit(NamedTuple):
    """A call of a `KvStorage` method."""

    method: Literal["copy_block", "discard_block", "clear"]
    group: NonNegativeInt = 0
    blocks: tuple[NonNegativeInt, ...] = ()


class BareSpan(NamedTuple):
    """A `Span` without its tokens, which only the embedding reads."""

    length: PositiveInt
    start: NonNegativeInt
    block_tables: list[list[int]]
    num_outputs: NonNegativeInt
    adapter: str | None

    @classmethod
    def of(cls, span: Span) -> Self:
        """It copies the tables, which the engine may change while the step is on its way."""
        tables = [list(table) for table in span.block_tables]
        return cls(len(span.token_ids), span.start, tables, span.num_outputs, span.adapter)


class Assign(BaseModel):
    """Answered with `Assigned`."""

    op: Literal["assign"] = "assign"
    first_layer: int
    end_layer: int


class Assigned(BaseModel):
    #: The largest budget, for all the model's layers, of which the stage can hold its part.
    budget_bytes: int
    weights_bytes: int
    #: The names of the tensors that it reads.
    inputs: set[str]


class Step(BaseModel):
    op: Literal["step"] = "step"
    #: Those since the last call, to be made first.
    edits: list[BlockEdit]
    spans: list[BareSpan]

    @property
    def plan(self) -> StepPlan:
        spans = [Span([0] * span.length, *span[1:]) for span in self.spans]
        return StepPlan(spans, wants_hidden_states=True)


class HoldWeights(BaseModel):
    """For sleep mode."""

    op: Literal["hold_weights"] = "hold_weights"
    edits: list[BlockEdit]
    are_held: bool


class StageCall(BaseModel):
    key: str
    call: Annotated[Assign | Step | HoldWeights, Field(discriminator="op")]


def send_line(link: socket.socket, message: BaseModel) -> None:
    link.sendall(message.model_dump_json().encode() + b"\n")


def read_line(link: socket.socket) -> bytes:
    """What has come when the line, the connection, or the room or time for it has ended."""
    line, deadline = b"", time.monotonic() + SILENT_SECONDS
    while b"\n" not in line and len(line) < _MAX_LINE_BYTES and time.monotonic() < deadline:
        if not (more := link.recv(_MAX_LINE_BYTES)):
            break
        line += more
    return line
