"""What `despina serve` is to run, and how its models share the server's options and KV budget."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import ByteSize

from despina.errors import SetupError, UsageError, quoted
from despina.formats.tasks import Task
from despina.machine import default_kv_bytes
from despina.protocol.tensors import triton_name
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.settings import Scaling, Supervision, TritonSettings
from despina_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSpec:
    id: str
    path: str
    source: SourceSettings
    decoder: DecoderSettings
    aliases: tuple[str, ...] = ()
    eager: bool = True
    #: The options that its own entry in a list of models gives.
    own_options: frozenset[str] = frozenset()

    @property
    def triton_name(self) -> str:
        return triton_name(self.id)


@dataclass(frozen=True)
class Deployment:
    #: The models as they were asked for, with no share of `kv_budget` yet.
    listed: list[ModelSpec]
    kv_budget: int | None
    triton: TritonSettings
    gateway: GatewaySettings | None
    supervision: Supervision
    scaling: Scaling

    @property
    def models(self) -> list[ModelSpec]:
        """Tasks are known only after conversion. Until then each model is taken for a decoder."""
        return self.models_given({})

    def models_given(
        self, tasks: Mapping[str, Task], weights_bytes: Sequence[int] = ()
    ) -> list[ModelSpec]:
        """The models, with the options and the KV budget dealt to those that can use them."""
        max_loaded = self.gateway.max_loaded_models if self.gateway else None
        specs = sharers = self.listed
        generating = {task.generates for task in tasks.values()}
        if len(generating) > 1:
            specs = [_without_others_options(spec, tasks[spec.id]) for spec in specs]
            sharers = [spec for spec in specs if tasks[spec.id].generates]
        # Where no model generates, they are still given a budget that was asked for, and refuse it.
        if self.kv_budget or (len(specs) > 1 and generating != {False}):
            most_weights = sum(sorted(weights_bytes, reverse=True)[:max_loaded])
            budget = self.kv_budget or default_kv_bytes(most_weights)
            divided = _divide_kv_budget(sharers, budget, max_loaded)
            specs = list({spec.id: spec for spec in (*specs, *divided)}.values())
        startable = [spec for spec in specs if spec.eager][:max_loaded]
        return [replace(spec, eager=spec in startable) for spec in specs]


def _without_others_options(spec: ModelSpec, task: Task) -> ModelSpec:
    """An option of the whole server passes by the models whose task does not read it."""
    unread = [name for name in spec.decoder.unread_by(task) if name not in spec.own_options]
    if unread:
        log.info(
            "Not applied to %s: %s.",
            spec.id,
            ", ".join(f"--{name}".replace("_", "-") for name in unread),
        )
    return replace(spec, decoder=spec.decoder.without(unread))


def _divide_kv_budget(
    specs: list[ModelSpec], budget: int, max_loaded: int | None
) -> list[ModelSpec]:
    """Models without a pool size of their own share what the others leave, equally."""
    own = [spec.decoder.kv_cache_memory_bytes for spec in specs]
    left = budget - sum(filter(None, own))
    sharers = min(own.count(None), max_loaded or len(specs))
    if left < sharers:
        raise UsageError(
            f"The models' own KV pools need more than the {budget // 2**20} MiB that all of them "
            "share. Lower those, or raise --kv-cache-memory-bytes."
        )
    sizes = [size or ByteSize(left // sharers) for size in own]
    return [
        replace(spec, decoder=spec.decoder.model_copy(update={"kv_cache_memory_bytes": size}))
        for spec, size in zip(specs, sizes, strict=True)
    ]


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
