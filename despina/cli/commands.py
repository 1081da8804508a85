"""The commands, and the settings models that give each its options."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from despina.cli.cached_models import Listing, PullSettings, Removal
from despina.cli.options import Command, Section
from despina.clients.batch.settings import BatchSettings
from despina.clients.bench.settings import BenchSettings
from despina.clients.chat import ChatSettings
from despina.protocol.messages import Name
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.spellings import MaybePath, listed
from despina.supervisor.settings import (
    Loading,
    Logging,
    Scaling,
    Settings,
    Supervision,
    TritonSettings,
)
from despina_gateway.settings import GatewaySettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

MODEL_OPTIONS = ("model", "models_dir", "models_config")
#: Options that say the same thing in different ways, so a higher layer replaces them together.
ALTERNATIVES = (MODEL_OPTIONS, ("served_model_name", "model_id"))

Names = Annotated[list[Name], BeforeValidator(listed)]
Models = Annotated[list[Annotated[str, Field(min_length=1), MaybePath]], BeforeValidator(listed)]


class ServedNames(Settings):
    served_model_name: Names = Field(
        [],
        description="The model's id in the API, then any other ids that it answers to. Unset: "
        "the hub id, or the folder's name.",
    )
    model_id: Name | None = Field(None, description="The same as one --served-model-name.")

    @property
    def names(self) -> list[str]:
        return [self.model_id] if self.model_id else self.served_model_name


class OneModel(ServedNames):
    model: Annotated[str, MaybePath] = Field(
        DEFAULT_MODEL,
        min_length=1,
        description="A Hugging Face id, a folder, or a GGUF or ONNX file. The same as MODEL.",
    )


class ModelChoice(ServedNames):
    model: Models = Field(
        [],
        description="Hugging Face ids, folders, or GGUF or ONNX files. The same as MODEL. Unset: "
        f"{DEFAULT_MODEL}, and on demand every model that despina pull has stored.",
    )
    models_dir: Path | None = Field(
        None, description="Serve each folder in this one as a model, under the folder's name."
    )
    models_config: Path | None = Field(
        None, description="Serve the models that this TOML, YAML or JSON file lists."
    )

    @model_validator(mode="after")
    def _names_only_one_model(self) -> Self:
        if self.names and (self.models_dir or self.models_config or len(self.model) > 1):
            raise ValueError("--served-model-name and --model-id need a single MODEL")
        return self


class ListedModel(Settings):
    """An entry of `--models-config`, apart from its options."""

    path: Annotated[str, MaybePath] = Field(
        min_length=1, description="A Hugging Face id, a folder, or a GGUF or ONNX file."
    )
    id: Name | None = Field(None, description="Its id in the API. Unset: as for MODEL.")
    aliases: Names = Field([], description="Other ids that it answers to.")
    eager: bool = Field(True, description="Load it at the start; false waits for its first use.")


class OutputRepository(Settings):
    out: Path = Field(description="The model repository to write to. It may hold other models.")


class Attachment(Settings):
    repository: Path = Field(description="The Triton repository. The same as REPOSITORY.")


MODELS = Section("Models", ModelChoice)
SOURCE = Section("Download and conversion", SourceSettings)
DECODER = Section("Decoder", DecoderSettings)
TRITON = Section("Triton", TritonSettings)
SUPERVISION = Section("Processes", Supervision)
LOADING = Section("Loading", Loading)
SCALING = Section("Scaling", Scaling)
GATEWAY = Section("Gateway", GatewaySettings)
_NAMING = Section("Name", ServedNames)
_LOGGING = Section("Logging", Logging)

ENTRY = Section("A listed model", ListedModel)

#: An entry of `--models-config` is read as if it were a command.
LISTED_MODEL = Command("a listed model", "", (ENTRY, SOURCE, DECODER))

_NEEDS_A_SERVER = ("cpus", "enable_sleep_mode", "enable_return_routed_experts", "stream_interval")
#: So are the arguments of `LLM`.
PYTHON_API = Command("LLM", "", (SOURCE, Section("", DecoderSettings, without=_NEEDS_A_SERVER)))

SERVE = Command(
    "despina serve",
    "Convert a model if need be, then run Triton and the gateway and look after both.",
    (
        MODELS,
        LOADING,
        SOURCE,
        DECODER,
        Section(GATEWAY.title, GatewaySettings, without=("triton_url", "behind_proxy")),
        TRITON,
        SUPERVISION,
        SCALING,
    ),
    positional="model",
)

RUN_BATCH = Command(
    "despina run-batch",
    "Answer a file of requests in OpenAI's batch format. Run it again to resume.",
    (
        Section("Batch", BatchSettings),
        Section("The batch's models", ModelChoice),
        SOURCE,
        DECODER,
        Section("Ranks", Scaling, only=("data_parallel_size", "numa_bind")),
        Section("Images", GatewaySettings, only=("allowed_media_domains", "media_fetch_timeout")),
        Section("Its Triton", TritonSettings, only=("tritonserver", "load_timeout")),
        _LOGGING,
    ),
    positional="model",
)

COMMANDS = {
    command.name: command
    for command in (
        SERVE,
        RUN_BATCH,
        Command(
            "despina gateway", "Run only the gateway, in front of a Triton elsewhere.", (GATEWAY,)
        ),
        Command(
            "despina convert",
            "Write a model repository for a Triton that has this package.",
            (
                Section("Model", OneModel),
                Section("Output", OutputRepository),
                SOURCE,
                DECODER,
                _LOGGING,
            ),
            positional="model",
        ),
        Command(
            "despina attach",
            "Add a decoder beside a logits model in an existing Triton repository.",
            (_NAMING, Section("Repository", Attachment), SOURCE, DECODER, _LOGGING),
            positional="repository",
        ),
        Command(
            "despina pull",
            "Download and convert a model, so that serve starts at once and with no network.",
            (Section("Model", PullSettings), SOURCE, _LOGGING),
            positional="model",
        ),
        Command(
            "despina list",
            "Show the converted models in the cache, with their sizes.",
            (Section("Cache", Listing),),
            reads_vllm_flags=False,
        ),
        Command(
            "despina rm",
            "Delete a model from the cache. It must not be in use.",
            (Section("Removal", Removal),),
            positional="name",
            reads_vllm_flags=False,
        ),
        Command(
            "despina chat",
            "Talk to a server from the terminal.",
            (Section("Chat", ChatSettings),),
            reads_vllm_flags=False,
        ),
        Command(
            "despina bench",
            "Measure any server that has OpenAI's API.",
            (Section("Load", BenchSettings),),
            reads_vllm_flags=False,
        ),
    )
}
