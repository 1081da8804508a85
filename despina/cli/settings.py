"""The launcher's own options. Each field is also a flag, a variable and a config key."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from despina.protocol.messages import Name
from despina.settings import listed
from despina_gateway.settings import GatewaySettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

#: Options that say the same thing in different ways, so a higher source overrides them together.
ALTERNATIVES = (("model", "models_dir", "models_config"), ("served_model_name", "model_id"))


Names = Annotated[list[Name], BeforeValidator(listed)]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Naming(Settings):
    served_model_name: Names = Field(
        [],
        description="The model's id in the API, then any other ids that it answers to. Unset: "
        "the hub id, or the folder's name.",
    )
    model_id: Name | None = Field(None, description="The same as one --served-model-name.")

    @property
    def names(self) -> list[str]:
        return [self.model_id] if self.model_id else self.served_model_name


class OneModel(Naming):
    model: str = Field(
        DEFAULT_MODEL,
        min_length=1,
        description="A Hugging Face id, a folder or an ONNX file. The same as MODEL.",
    )


class ModelChoice(OneModel):
    models_dir: Path | None = Field(
        None, description="Serve each folder in this one as a model, under the folder's name."
    )
    models_config: Path | None = Field(
        None, description="Serve the models that this TOML, YAML or JSON file lists."
    )

    @model_validator(mode="after")
    def _names_only_one_model(self) -> Self:
        if self.names and (self.models_dir or self.models_config):
            raise ValueError("--served-model-name and --model-id need a single MODEL")
        return self


class ListedModel(Settings):
    """An entry of `--models-config`, apart from its options."""

    path: str = Field(min_length=1, description="A Hugging Face id, a folder or an ONNX file.")
    id: Name | None = Field(None, description="Its id in the API. Unset: as for MODEL.")
    aliases: Names = Field([], description="Other ids that it answers to.")
    eager: bool = Field(True, description="Load it at the start; false waits for its first use.")


class Logging(Settings):
    log_level: Annotated[LogLevel, GatewaySettings.model_fields["log_level"]] = Field()


class Supervision(Logging):
    headless: bool = Field(False, description="Run Triton without the gateway.")
    shutdown_timeout: Annotated[float, GatewaySettings.model_fields["shutdown_timeout"]] = Field()
    max_restarts: int = Field(
        5,
        ge=0,
        description="Give up on a process that crashes again after this many restarts "
        "in a row, none of which lasted a minute.",
    )


class Scaling(Settings):
    data_parallel_size: int = Field(
        1, ge=1, le=256, description="Decoders of each model, each on CPUs of its own."
    )
    numa_bind: bool = Field(False, description="Keep each of them within one NUMA node.")
    health_port: int | None = Field(
        None, ge=1, le=65535, description="With --headless: be a replica, and serve /health here."
    )

    @property
    def binds_ranks(self) -> bool:
        return self.data_parallel_size > 1 or self.numa_bind


class Destination(Settings):
    out: Path = Field(description="The model repository to write to. It may hold other models.")


class Attachment(Settings):
    repository: Path = Field(description="The Triton repository. The same as REPOSITORY.")
