"""What the supervisor tells a stage, and asks of it. Like the supervisor, it needs no NumPy."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from despina.errors import UsageError
from despina.settings import DecoderSettings

_PLACEMENT_FILE = "pipeline.json"
_UNSUPPORTED = {
    "kv_offloading_size": "each block is spread over the stages",
    "prefill_peers": "each block is spread over the stages",
    "enable_return_routed_experts": "the stages do not send back their experts",
}


class Placement(BaseModel):
    """A Triton model's place in a pipeline. The supervisor lays it in the version folder."""

    stage: int
    num_stages: int
    #: The decoder's version folder on this machine.
    model_folder: Path
    #: Its share of its machine's memory. The layers are divided in proportion.
    memory_bytes: int
    master: tuple[str, int]
    #: Known to all of the pipeline's nodes, and never sent.
    secret: str = Field(repr=False)
    #: Where its own Triton listens for gRPC.
    grpc: tuple[str, int]
    #: The longest wait for the stages to join, and for each to load.
    load_seconds: float

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / _PLACEMENT_FILE
        return cls.model_validate_json(path.read_bytes()) if path.exists() else None

    def write(self, folder: Path) -> None:
        (folder / _PLACEMENT_FILE).write_text(self.model_dump_json(), "utf-8")


class StageReport(BaseModel):
    """For the stage's supervisor, in answer to a request without inputs."""

    #: Why a decoder has turned it away. It then tries no more.
    refusal: str | None
    is_busy: bool
    #: For which it has been busy with one call, or else idle.
    seconds: float


def refuse_unsupported(settings: DecoderSettings) -> None:
    for name, reason in _UNSUPPORTED.items():
        if getattr(settings, name):
            raise UsageError(
                f"--{name.replace('_', '-')} does not work with --pipeline-parallel-size, because "
                f"{reason}. Leave one of them out."
            )
