"""Reads the steps that sentence-transformers takes around the graph, from that library's files."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from despina.errors import SetupError, quoted
from despina.formats.embedding import Pooling
from despina.models.graph import Module
from despina.models.layers.containers import Linear, Sequential
from despina.models.layers.mlp import Activate
from despina.models.readers.safetensors import read_tensors
from despina.models.readers.tensors import Tensor
from despina.sources.files import damaged, read_json_object
from despina.sources.source import FolderSource, Source

MODULES_FILE = "modules.json"

_USUAL_POOLING_FILE = "1_Pooling/config.json"
#: An embedding model's modules, or a reranker's.
_STEPS = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?")

#: Each mode's name, and the switch that older files have for it, in the order of joining.
_MODES: dict[str, tuple[str, Pooling]] = {
    "cls": ("pooling_mode_cls_token", "CLS"),
    "max": ("pooling_mode_max_tokens", "MAX"),
    "mean": ("pooling_mode_mean_tokens", "MEAN"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "MEAN_SQRT_LEN"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "WEIGHTED_MEAN"),
    "lasttoken": ("pooling_mode_lasttoken", "LAST"),
}
_TORCH_ACTIVATIONS: dict[str, Module] = {
    "Identity": Sequential(),
    "Tanh": Activate("tanh"),
    "ReLU": Activate("relu"),
    "GELU": Activate("gelu"),
    "SiLU": Activate("silu"),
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
    activation_fn: str | None = None
    processing_kwargs: dict[str, dict[str, Any]] = {}
    modality_config: dict[str, Any] = {}


class Dense(BaseModel):
    """A linear module and its activation, for the pooled vector."""

    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _LogitScore(BaseModel):
    true_token_id: int
    false_token_id: int | None = None


_Config = TypeVar("_Config", bound=BaseModel)


@dataclass(frozen=True)
class Recipe:
    #: Empty if no file says.
    pooling: list[Pooling]
    #: Its list of modules has no pooling.
    gives_token_vectors: bool
    normalize: bool
    prefix: str
    lowercases: bool
    max_length: int | None
    dimensions: int | None
    #: By their folders, in order.
    dense: dict[str, Dense]
    #: Whether each text is put into the chat template.
    takes_messages: bool

    #: For a reranker that is a decoder: the token for no, if there is one, and that for yes.
    score_tokens: tuple[int, ...]
    activation_function: str | None
    template_variables: dict[str, Any]


def read_recipe(source: Source) -> Recipe:
    options = _read_options(source)
    prefix = options.prompts.get(options.default_prompt_name or "") or ""
    folders = _read_modules(source)
    pooling_files = [_config_file(each) for each in folders["Pooling"]]
    source.fetch(pooling_files)
    pooling = source.read_json(next(iter(pooling_files), _USUAL_POOLING_FILE))
    if prefix and pooling.get("include_prompt") is False:
        raise _unimplemented(source, "pooling that leaves out its default prompt")
    score = next((_read_config(source, each, _LogitScore) for each in folders["LogitScore"]), None)
    tokens = [score.false_token_id, score.true_token_id] if score else []
    return Recipe(
        pooling=_read_modes(source, pooling) if pooling else [],
        gives_token_vectors=MODULES_FILE in source.files and not pooling_files,
        normalize=not pooling_files or bool(folders["Normalize"]),
        prefix=prefix,
        lowercases=options.do_lower_case,
        max_length=options.max_seq_length,
        dimensions=options.truncate_dim,
        dense={each: _read_config(source, each, Dense) for each in folders["Dense"]},
        takes_messages="message" in options.modality_config,
        score_tokens=tuple(token for token in tokens if token is not None),
        activation_function=options.activation_fn,
        template_variables=options.processing_kwargs.get("chat_template", {}),
    )


def read_dense(
    source: Source, recipe: Recipe, listed: Mapping[str, Tensor]
) -> tuple[list[Module], dict[str, Tensor]]:
    """The Dense modules as layers, and their weights. A GGUF file has `listed` those itself."""
    modules: list[Module] = []
    tensors = dict(listed)
    for path, dense in recipe.dense.items():
        function = dense.activation_function.rpartition(".")[2]
        if function not in _TORCH_ACTIVATIONS:
            raise _unimplemented(source, f"a Dense module with the activation {quoted(function)}")
        modules += [Linear(f"{path}.linear", dense.out_features, dense.bias)]
        modules += [_TORCH_ACTIVATIONS[function]]
        if f"{path}.linear.weight" in listed:
            continue
        if (file := f"{path}/model.safetensors") not in source.files:
            raise SetupError(
                f"{source.origin} has no {quoted(file)}, and loading pickled weights can run any "
                "code. Save it again: SentenceTransformer(MODEL).save(FOLDER)."
            )
        stored = read_tensors(FolderSource(source.path(file).parent))
        tensors |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
    return modules, tensors


def _read_options(source: Source) -> _Options:
    options: dict[str, Any] = {}
    for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
        options |= source.read_json(name)
        try:
            checked = _Options.model_validate(options)
        except ValidationError as error:
            raise damaged(source.path(name), f"see {error.errors()[0]['loc'][0]}") from error
    return checked


def _read_modules(source: Source) -> defaultdict[str, list[str]]:
    """The folders of the modules of each class."""
    if MODULES_FILE not in source.files:
        return defaultdict(list)
    path = source.path(MODULES_FILE)
    try:
        modules = TypeAdapter(list[_Module]).validate_json(path.read_bytes())
    except ValidationError as error:
        raise damaged(path, "it is not a list of modules") from error
    steps, folders = [], defaultdict(list)
    for module in modules:
        library, step = module.type.partition(".")[0], module.type.rpartition(".")[2]
        steps.append(step)
        if library != "sentence_transformers" or not _STEPS.fullmatch(" ".join(steps)):
            raise _unimplemented(source, f"the module {quoted(module.type)}")
        folders[step].append(module.path)
    return folders


def _config_file(folder: str) -> str:
    return str(PurePosixPath(folder, "config.json"))


def _read_config(source: Source, folder: str, kind: type[_Config]) -> _Config:
    try:
        return kind.model_validate(read_json_object(source.path(_config_file(folder))))
    except ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise _unimplemented(source, f"a form of {key} in {quoted(folder)}") from error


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
        "Transformer, then Pooling, then perhaps Dense and Normalize."
    )
