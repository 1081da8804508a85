"""The commands, and which settings models give each its options."""

from dataclasses import dataclass
from functools import cached_property

from despina.cli import settings
from despina.cli.options import Option, Section, options_of
from despina.clients.bench.settings import BenchSettings
from despina.clients.chat import ChatSettings
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.triton import TritonSettings
from despina_gateway.settings import GatewaySettings


@dataclass(frozen=True)
class Command:
    #: How messages name it.
    title: str
    summary: str
    sections: tuple[Section, ...]
    #: The option that may also be given without its flag.
    positional: str | None = None
    reads_vllm_flags: bool = True

    @property
    def name(self) -> str:
        return self.title.removeprefix("despina ")

    @cached_property
    def options(self) -> dict[str, Option]:
        return options_of(*self.sections)


MODELS = Section("Models", settings.ModelChoice)
SOURCE = Section("Download and conversion", SourceSettings)
DECODER = Section("Decoder", DecoderSettings)
TRITON = Section("Triton", TritonSettings)
SUPERVISION = Section("Processes", settings.Supervision)
SCALING = Section("Scaling", settings.Scaling)
GATEWAY = Section("Gateway", GatewaySettings)
_NAMING = Section("Name", settings.Naming)
_LOGGING = Section("Logging", settings.Logging)

SERVE = Command(
    "despina serve",
    "Convert a model if need be, then run Triton and the gateway and look after both.",
    (
        MODELS,
        SOURCE,
        DECODER,
        Section(GATEWAY.title, GatewaySettings, without=("triton_url", "behind_proxy")),
        TRITON,
        SUPERVISION,
        SCALING,
    ),
    positional="model",
)

COMMANDS = {
    command.name: command
    for command in (
        SERVE,
        Command(
            "despina gateway", "Run only the gateway, in front of a Triton elsewhere.", (GATEWAY,)
        ),
        Command(
            "despina convert",
            "Write a model repository for a Triton that has this package.",
            (
                Section("Model", settings.OneModel),
                Section("Output", settings.Destination),
                SOURCE,
                DECODER,
                _LOGGING,
            ),
            positional="model",
        ),
        Command(
            "despina attach",
            "Add a decoder beside a logits model in an existing Triton repository.",
            (_NAMING, Section("Repository", settings.Attachment), SOURCE, DECODER, _LOGGING),
            positional="repository",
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
