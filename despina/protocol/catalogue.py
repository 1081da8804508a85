"""What a gateway asks of the model manager, and what it is told of each model.

The manager runs beside Triton. Calls reach it through the Triton model `MANAGER`, in the same two
tensors as a decoder's, so a gateway needs no second address. Each call has one answer.
"""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from despina.errors import ErrorCode, RequestError, quoted
from despina.formats.tasks import Task
from despina.protocol.calls import PROTOCOL_VERSION
from despina.protocol.events import Failed
from despina.protocol.messages import Name
from despina.protocol.replies import Described, Description, EmbedderDescription, Report

MANAGER = "despina_manager"
#: A gateway asks again, if it has sent a model requests for this long since the last answer.
TRUSTED_SECONDS = 1.0

AnyDescription = Annotated[Description | EmbedderDescription, Field(discriminator="kind")]


class Abilities(BaseModel):
    """The part of a description that a model's files tell, so it is known before a load."""

    task: Task = Task.GENERATE
    model_type: str = ""
    quantization: str = ""
    num_parameters: int = 0
    max_model_len: int | None = None
    dimensions: int | None = None
    max_images: int | None = None
    can_hear: bool = False
    has_chat_template: bool = False
    can_think: bool = False
    can_infill: bool = False
    adapters: list[str] = []

    @classmethod
    def of(cls, description: Described) -> Self:
        return cls.model_validate(description, from_attributes=True)


class ModelCard(BaseModel):
    type: Literal["model"] = "model"
    id: str
    aliases: list[str] = []
    ranks: list[str] = Field(description="Its decoders, or its embedder, by their Triton names.")
    abilities: Abilities
    description: AnyDescription | None = Field(None, description="Set while it is loaded.")
    is_making_room: bool = Field(False, description="Its new requests wait for another's load.")
    problem: str | None = Field(None, description="Why it cannot be served, if that is known.")
    disk_bytes: int = 0
    memory_bytes: int = Field(0, description="While it is loaded: its weights and its KV budget.")
    digest: str = Field("", description="64 hex digits, which change with its files.")
    modified_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    last_request_at: datetime | None = None
    expires_at: datetime | None = Field(None, description="When it is unloaded, if it stays idle.")

    @property
    def is_usable(self) -> bool:
        """False if it could not be converted, so that not even its task is known."""
        return self.abilities.max_model_len is not None

    @property
    def is_ready(self) -> bool:
        return self.description is not None and not self.is_making_room


class ModelCards(BaseModel):
    type: Literal["models"] = "models"
    protocol_version: int = PROTOCOL_VERSION
    is_starting: bool = False
    #: The default comes first.
    cards: list[ModelCard]


class PullProgress(BaseModel):
    type: Literal["pull"] = "pull"
    status: str
    file: str | None = None
    completed_bytes: int = 0
    total_bytes: int = 0
    is_done: bool = False


class EngineReport(Report):
    model_id: str
    rank: int | None = Field(description="None for an embedder's encoder model.")

    @property
    def engine(self) -> str:
        """Its label in the metrics. As in vLLM, that is the rank."""
        return "encoder" if self.rank is None else str(self.rank)


class EngineReports(BaseModel):
    type: Literal["reports"] = "reports"
    protocol_version: int = PROTOCOL_VERSION
    reports: list[EngineReport]


class GetReports(BaseModel):
    """Answered with `EngineReports`, and with no call to any model."""

    op: Literal["reports"] = "reports"


class ListModels(BaseModel):
    """Answered with `ModelCards`."""

    op: Literal["list"] = "list"
    rescan: bool = Field(False, description="First look for models that have come or gone.")


class Ensure(BaseModel):
    """Loads a model if it can have the room now. Answered with its `ModelCard`.

    A caller who still wants a model that is not ready asks again, and so keeps its place in line.
    An operator's call waits.
    """

    op: Literal["ensure"] = "ensure"
    model: Name
    keep_alive: float | None = Field(
        None, lt=10**10, description="Idle seconds to stay; negative: for good."
    )
    was_missing: bool = Field(False, description="Triton has just refused a call to it.")
    is_operator: bool = Field(False, description="Take in new versions, and keep it loaded.")
    max_loaded: int | None = Field(None, ge=1, description="The gateway's --max-loaded-models.")


class Unload(BaseModel):
    """Answered with the `ModelCard`."""

    op: Literal["unload"] = "unload"
    model: Name
    is_operator: bool = Field(False, description="Others may only end a stay that is on demand.")
    when_idle: bool = Field(False, description="If it is busy, that is no refusal.")


class Pull(BaseModel):
    """Answered with `PullProgress`. The download goes on for as long as this is asked again."""

    op: Literal["pull"] = "pull"
    model: Name


class Remove(BaseModel):
    """Deletes a stored model. Answered with `ModelCards`."""

    op: Literal["remove"] = "remove"
    model: Name


def in_flight(model_id: str) -> RequestError:
    return RequestError(
        ErrorCode.CONFLICT,
        f"The model {quoted(model_id)} has requests in flight. Unload it when they have finished.",
    )


ManagerCall = ListModels | GetReports | Ensure | Unload | Pull | Remove
ManagerAnswer = ModelCard | ModelCards | EngineReports | PullProgress | Failed

MANAGER_CALLS: TypeAdapter[ManagerCall] = TypeAdapter(
    Annotated[ManagerCall, Field(discriminator="op")]
)
MANAGER_ANSWERS: TypeAdapter[ManagerAnswer] = TypeAdapter(
    Annotated[ManagerAnswer, Field(discriminator="type")]
)
