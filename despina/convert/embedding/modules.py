"""Reads the steps that sentence-transformers takes around the graph, from that library's files."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from despina.errors import SetupError, quoted
from despina.formats.embedding import Pooling
from despina.sources.files import damaged
from despina.sources.source import Source

MODULES_FILE = "modules.json"

_USUAL_POOLING_FILE = "1_Pooling/config.json"
_STEPS = ("Transformer", "Pooling", "Normalize")

#: Each mode's name, and the switch that older files have for it, in the order of joining.
_MODES: dict[str, tuple[str, Pooling]] = {
    "cls": ("pooling_mode_cls_token", "CLS"),
    "max": ("pooling_mode_max_tokens", "MAX"),
    "mean": ("pooling_mode_mean_tokens", "MEAN"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "MEAN_SQRT_LEN"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "WEIGHTED_MEAN"),
    "lasttoken": ("pooling_mode_lasttoken", "LAST"),
}


class _Module(BaseModel):
    path: str = ""
    type: str


class _Options(BaseModel):
    """The keys that matter in sentence_bert_config.json and config_sentence_transformers.json."""

    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


@dataclass(frozen=True)
class Recipe:
    #: Empty if no file says.
    pooling: list[Pooling]
    normalize: bool
    prefix: str
    lowercases: bool
    max_length: int | None
    dimensions: int | None


def read_recipe(source: Source) -> Recipe:
    options = _read_options(source)
    prefix = options.prompts.get(options.default_prompt_name or "") or ""
    pooling_file, normalize = _USUAL_POOLING_FILE, True
    if MODULES_FILE in source.files:
        _, pooler, *normalizer = _read_modules(source)
        pooling_file, normalize = str(PurePosixPath(pooler.path, "config.json")), bool(normalizer)
        source.fetch([pooling_file])
    pooling = source.read_json(pooling_file)
    if prefix and pooling.get("include_prompt") is False:
        raise _unimplemented(source, "pooling that leaves out its default prompt")
    return Recipe(
        pooling=_read_modes(source, pooling) if pooling else [],
        normalize=normalize,
        prefix=prefix,
        lowercases=options.do_lower_case,
        max_length=options.max_seq_length,
        dimensions=options.truncate_dim,
    )


def _read_options(source: Source) -> _Options:
    options: dict[str, Any] = {}
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
        options |= source.read_json(name)
        try:
            checked = _Options.model_validate(options)
        except ValidationError as error:
            raise damaged(source.path(name), f"see {error.errors()[0]['loc'][0]}") from error
    return checked


def _read_modules(source: Source) -> list[_Module]:
    path = source.path(MODULES_FILE)
    try:
        modules = TypeAdapter(list[_Module]).validate_json(path.read_bytes())
    except ValidationError as error:
        raise damaged(path, "it is not a list of modules") from error
    for position, module in enumerate(modules):
        library, step = module.type.partition(".")[0], module.type.rpartition(".")[2]
        if library != "sentence_transformers" or _STEPS[position : position + 1] != (step,):
            raise _unimplemented(source, f"the module {quoted(module.type)}")
    if len(modules) < 2:
        raise _unimplemented(source, "no Pooling module, and so a vector for each token")
    return modules


def _read_modes(source: Source, config: dict[str, Any]) -> list[Pooling]:
    switched_on = [name for name, (switch, _) in _MODES.items() if config.get(switch)]
    names = config.get("pooling_mode") or switched_on or "mean"
    modes = []
    for name in map(str, names if isinstance(names, list) else [names]):
        if name not in _MODES:
            raise _unimplemented(source, f"the pooling mode {quoted(name)}")
        modes.append(_MODES[name][1])
    return modes


def _unimplemented(source: Source, what: str) -> SetupError:
    return SetupError(
        f"{source.origin} has {what}, which Despina does not implement. Choose a model that is a "
        "Transformer, then Pooling, then perhaps Normalize."
    )
