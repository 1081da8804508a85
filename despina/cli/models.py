"""Works out which models `despina serve` was asked for, and with what options."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ByteSize

from despina.cli.commands import DECODER, SOURCE, Command
from despina.cli.config_files import read_table, values_of
from despina.cli.layers import interpret
from despina.cli.options import Section
from despina.cli.settings import ListedModel, ModelChoice
from despina.cli.values import UsageError, Values, flag_of, validate
from despina.convert import default_model_id
from despina.errors import SetupError, quoted
from despina.formats.manifest import ModelKind
from despina.machine import default_kv_bytes
from despina.protocol.tensors import (
    MAX_NAME_LENGTH,
    encoder_name,
    is_usable_name,
    logits_name,
    triton_name,
    vision_name,
)
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings

ENTRY = Section("A listed model", ListedModel)

_LISTING = Command("a listed model", "", (ENTRY, SOURCE, DECODER))
_KV_BUDGET = "kv_cache_memory_bytes"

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


def list_models(
    values: Values, max_loaded: int | None, kinds: Mapping[str, ModelKind] | None = None
) -> list[ModelSpec]:
    """`kinds`, by id, is known only after conversion. Until then each is taken for a decoder."""
    choice = validate(ModelChoice, values)
    shared = {name: given for name, given in values.items() if name != _KV_BUDGET}
    if choice.models_config:
        specs = _listed_models(choice.models_config, shared)
    elif choice.models_dir:
        folders = _model_folders(choice.models_dir)
        specs = [_spec(ListedModel(path=str(path), id=path.name), shared) for path in folders]
    else:
        first, *aliases = choice.names or [default_model_id(choice.model)]
        specs = [_spec(ListedModel(path=choice.model, id=first, aliases=aliases), shared)]
    _refuse_collisions(specs)
    budget = validate(DecoderSettings, values).kv_cache_memory_bytes
    sharers = specs
    if kinds and len(set(kinds.values())) > 1:
        specs = [_without_others_options(spec, kinds.get(spec.id, "decoder")) for spec in specs]
        sharers = [spec for spec in specs if kinds.get(spec.id) != "embedder"]
    # Where there are only embedders, they are given a budget that was asked for, and refuse it.
    if budget or (len(specs) > 1 and set((kinds or {}).values()) != {"embedder"}):
        divided = _divide_kv_budget(sharers, budget or default_kv_bytes(), max_loaded)
        by_id = {spec.id: spec for spec in (*specs, *divided)}
        specs = list(by_id.values())
    startable = [spec for spec in specs if spec.eager][:max_loaded]
    return [replace(spec, eager=spec in startable) for spec in specs]


def _without_others_options(spec: ModelSpec, kind: ModelKind) -> ModelSpec:
    """An option of the whole server passes by the models whose kind does not read it."""
    unread = [name for name in spec.decoder.unread_by(kind) if name not in spec.own_options]
    if unread:
        log.info("Not applied to %s: %s.", spec.id, ", ".join(map(flag_of, unread)))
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
        replace(spec, decoder=spec.decoder.model_copy(update={_KV_BUDGET: size}))
        for spec, size in zip(specs, sizes, strict=True)
    ]


def _spec(entry: ListedModel, values: Values) -> ModelSpec:
    return ModelSpec(
        id=entry.id or default_model_id(entry.path),
        path=entry.path,
        source=validate(SourceSettings, values),
        decoder=validate(DecoderSettings, values),
        aliases=tuple(entry.aliases),
        eager=entry.eager,
    )


def _model_folders(parent: Path) -> list[Path]:
    if not parent.is_dir():
        raise SetupError(f"{parent} is not a folder. Give --models-dir a folder of model folders.")
    folders = sorted(
        path
        for path in parent.iterdir()
        if path.is_dir() and not path.name.startswith(".") and path.name != "lost+found"
    )
    if not folders or (parent / "config.json").exists():
        raise SetupError(
            f"{parent} is not a folder of model folders. If it is one model, give it as MODEL."
        )
    return folders


def _listed_models(path: Path, shared: Values) -> list[ModelSpec]:
    table = values_of(read_table(path), path)
    entries: Any = table.pop("models").value if "models" in table else None
    for given in table.values():
        raise UsageError(
            f"{given.origin} is outside 'models'. Put it in a model's entry, or in --config."
        )
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise UsageError(f"{path} must list 'models', each a table with a 'path'.")
    specs = []
    for number, entry in enumerate(entries, start=1):
        place = f"model {number} of {path}"
        own = interpret(_LISTING, values_of(entry, path, place))
        if "path" not in own:
            raise UsageError(f"There is no 'path' in {place}. Give a folder or a hub id.")
        spec = _spec(validate(ListedModel, own), shared | own)
        specs.append(replace(spec, own_options=frozenset(own)))
    return specs


def _refuse_collisions(specs: list[ModelSpec]) -> None:
    api_ids: set[str] = set()
    triton_owners: dict[str, str] = {}
    for spec in specs:
        for name in (spec.id, *spec.aliases, *spec.decoder.lora_modules):
            if name in api_ids:
                raise UsageError(f"Two models or adapters are named {quoted(name)}. Rename one.")
            api_ids.add(name)
        if not is_usable_name(spec.triton_name):
            raise UsageError(
                f"The id {quoted(spec.id)} begins with a dot or has over "
                f"{MAX_NAME_LENGTH} characters, so Triton cannot use it. Choose another."
            )
        for name_of in (triton_name, logits_name, vision_name, encoder_name):
            name = name_of(spec.id)
            if (owner := triton_owners.setdefault(name, spec.id)) != spec.id:
                raise UsageError(
                    f"{quoted(owner)} and {quoted(spec.id)} would both be {name} in Triton. Give "
                    "one of them another id."
                )
