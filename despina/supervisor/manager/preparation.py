"""Converts a model and links it into the repository that Triton serves.

All of this belongs in a process of its own: see `run_apart`.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from despina import convert
from despina.convert.repository import (
    Prepared,
    PreparedModel,
    open_prepared,
    open_version,
    served_companions,
    with_stored_settings,
)
from despina.convert.versions import served_versions
from despina.errors import SetupError
from despina.formats.tasks import Task
from despina.machine import held_bytes
from despina.protocol.tensors import logits_name, rank_name
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from despina.supervisor.deployment import ModelSpec
from despina.supervisor.manager.budget import Footprint, Grant, MemoryBudget, side_by_side
from despina.supervisor.manager.profile import Profile, profile_of
from despina.supervisor.ranks import rank_settings
from despina.supervisor.settings import Scaling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinkedModel:
    profile: Profile
    footprint: Footprint
    #: The Triton models to load before its own.
    companions: list[str]
    #: Its decoder or embedder, and any further decoders of `--data-parallel-size`.
    ranks: list[str]
    #: Those that its version policy serves. The profile is the last one's.
    versions: list[str]
    #: The settings of each of its ranks or stages on this machine.
    shares: list[DecoderSettings]
    #: Names that its user already knows it by, which it answers to unless another model does.
    aliases: tuple[str, ...]
    #: Where its files and its draft model's really are.
    folders: list[Path]

    @property
    def triton_names(self) -> list[str]:
        return [*self.companions, *self.ranks]


def examine(spec: ModelSpec, scaling: Scaling, budget: MemoryBudget) -> Profile:
    """For a model whose settings depend on the others', once they have all been converted."""
    prepared, settings = _prepare(spec, scaling)
    return _profile_here(prepared, with_stored_settings(prepared, settings), scaling, budget)


def link(spec: ModelSpec, repository: Path, scaling: Scaling, budget: MemoryBudget) -> LinkedModel:
    """A second call takes in what has changed, such as a new version."""
    prepared, given = _prepare(spec, scaling)
    task = prepared.manifest.task
    if task is Task.TRANSCRIBE and scaling.pipeline_parallel_size > 1:
        raise SetupError(f"{spec.id} is {task.noun}, which has no pipeline. Use --threads.")
    if unread := spec.unread_by(task):
        flags = ", ".join(f"--{name}".replace("_", "-") for name in unread)
        log.info("Not applied to %s: %s.", spec.id, flags)
    *earlier, _ = served = served_versions(prepared.folder.parent)
    if earlier and scaling.pipeline_parallel_size > 1:
        raise SetupError(f"A pipeline serves one version. Narrow the version_policy of {spec.id}.")
    versions = [*map(open_version, earlier), prepared]
    profiles, grants = zip(*(_measure(v, given, scaling, budget) for v in versions), strict=True)
    changes, footprint, _ = side_by_side(grants)

    given = given.model_copy(update=changes)
    shares = rank_settings(given, scaling) if task.generates else [given]
    first, *others = shares[: scaling.data_parallel_size]  # Any more are pipeline stages'.
    ranks = {rank_name(spec.id, rank): each for rank, each in enumerate(others, start=1)}
    linked = convert.link_model(prepared, repository, spec.id, first, ranks).folder.parent
    # The logits model would open all of a pipeline's layers for whoever called it.
    unloaded = logits_name(spec.id) if scaling.pipeline_parallel_size > 1 else None
    return LinkedModel(
        profiles[-1],
        footprint,
        [name for name in served_companions(linked) if name != unloaded],
        [linked.name, *ranks],
        [folder.name for folder in served],
        shares,
        prepared.aliases,
        [prepared.folder, *([Path(given.spec_model)] if given.spec_model else [])],
    )


def with_draft_model(decoder: DecoderSettings, source: SourceSettings) -> DecoderSettings:
    """Converts `spec_model`, since the decoder takes only a converted model's folder."""
    if decoder.spec_model is None:
        return decoder
    draft = convert.prepare_drafter(decoder.spec_model, source)
    return decoder.model_copy(update={"spec_model": str(draft)})


def _measure(
    version: Prepared, given: DecoderSettings, scaling: Scaling, budget: MemoryBudget
) -> tuple[Profile, Grant]:
    settings = with_stored_settings(version, given)
    if budget.kv_bytes and not given.kv_cache_memory_bytes:
        settings = settings.without(["kv_cache_memory_bytes"])
    profile = _profile_here(version, settings, scaling, budget)
    grant = budget.grant(profile, settings, scaling.data_parallel_size)
    profile.abilities.max_model_len = grant.max_model_len
    profile.abilities.adapters = list(settings.lora_modules)
    return profile, grant


def _profile_here(
    version: Prepared, settings: DecoderSettings, scaling: Scaling, budget: MemoryBudget
) -> Profile:
    """With the weights that this machine holds."""
    profile, count = profile_of(version, settings), scaling.nnodes
    shares = profile.weights_bytes // count, profile.evictable_bytes // count
    profile.weights_bytes = held_bytes(*shares, budget.memory_bytes)
    return profile


def _prepare(spec: ModelSpec, scaling: Scaling) -> tuple[Prepared, DecoderSettings]:
    """The converted model, and those of the given settings that apply to it."""
    if spec.is_stored:
        prepared = open_prepared(Path(spec.path))
    else:
        prepared = convert.prepare(spec.path, spec.source, must_fit=scaling.nnodes == 1)
    task = prepared.manifest.task
    settings = spec.decoder.without(spec.unread_by(task))
    settings.check_read_by(task, spec.id)
    if isinstance(prepared, PreparedModel):
        if spec.is_stored and (settings.max_model_len or 0) > prepared.manifest.context_length:
            settings = settings.without(["max_model_len"])
        with_stored_settings(prepared, settings).check_against(prepared.manifest)
    return prepared, with_draft_model(settings, spec.source)
