"""What `despina serve` is to run."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from despina.errors import SetupError, quoted
from despina.formats.tasks import Task
from despina.protocol.tensors import encoder_name, logits_name, triton_name, vision_name
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.settings import Loading, Scaling, Supervision, TritonSettings
from despina_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

#: Options that are right only for the model that they were given with.
_OF_ONE_MODEL = (
    *("runner", "pooler_config", "generation_config", "chat_template", "task_prompts"),
    *("tool_call_parser", "reasoning_parser", "lora_modules", "spec_method", "spec_model"),
    *("mamba_cache_mode", "mamba_block_size", "enable_return_routed_experts", "prefill_peers"),
    *("enable_expert_parallel", "mm_processor_kwargs"),
)


@dataclass(frozen=True)
class ModelSpec:
    id: str
    path: str
    source: SourceSettings
    decoder: DecoderSettings
    aliases: tuple[str, ...] = ()
    eager: bool = True
    #: The options that were given for it alone. The others are for the whole server.
    own_options: frozenset[str] = frozenset()
    #: It was not named, but found among the stored models.
    is_stored: bool = False

    @property
    def triton_name(self) -> str:
        return triton_name(self.id)

    @property
    def all_triton_names(self) -> list[str]:
        """Those that it might take, whatever kind of model it turns out to be."""
        return [name(self.id) for name in (triton_name, logits_name, vision_name, encoder_name)]

    def unread_by(self, task: Task) -> list[str]:
        """An option of the whole server passes by the models whose task does not read it."""
        return [name for name in self.decoder.unread_by(task) if name not in self.own_options]

    def for_stored(self, name: str, path: Path) -> Self:
        """The server's options, as given with this model, for one that is stored."""
        return replace(
            self,
            id=name,
            path=str(path),
            decoder=self.decoder.without(_OF_ONE_MODEL),
            aliases=(),
            eager=False,
            own_options=frozenset(),
            is_stored=True,
        )


@dataclass(frozen=True)
class Deployment:
    models: list[ModelSpec]
    kv_budget: int | None
    triton: TritonSettings
    gateway: GatewaySettings | None
    supervision: Supervision
    scaling: Scaling
    loading: Loading
    #: No model was named, so the stored ones are served beside the default.
    serves_stored: bool = False
    #: The other Triton models of the repositories that were named.
    neighbours: list[Path] = field(default_factory=list)

    @property
    def own_pools_bytes(self) -> int:
        return sum(model.decoder.kv_cache_memory_bytes or 0 for model in self.models)


def report_broken(problems: dict[str, str], num_models: int, needs_all: bool = False) -> None:
    """A broken model stops the server only if no other is left. `problems` is by model id."""
    reasons = "".join(f"\n  {model_id}: {problem}" for model_id, problem in problems.items())
    if needs_all and 0 < len(problems) < num_models:
        raise SetupError(f"A replica must serve all of its models.{reasons}")
    if len(problems) < num_models:
        for model_id, problem in problems.items():
            log.error("%s is not served. %s", quoted(model_id), problem)
    elif num_models == 1:
        raise SetupError(*problems.values())
    else:
        raise SetupError(f"None of the models can be served.{reasons}")
