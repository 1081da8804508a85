"""Finds the language model in a user's Triton repository, and reads its tensors."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInput
from tritonclient.utils import triton_to_np_dtype

from despina.convert.contents import is_converted, triton_models_at
from despina.convert.imported.files import declared_tensors, load_graph
from despina.convert.imported.recognise import ROLES
from despina.convert.templates import CONFIG_FILE, read_config
from despina.convert.versions import served_versions
from despina.errors import SetupError, quoted
from despina.formats.manifest import GRAPH_FILE
from despina.runners.stock.signature import GraphTensor

logger = logging.getLogger(__name__)

#: What Triton gives a model whose configuration it works out for itself.
_COMPLETED_MAX_BATCH_SIZE = 4


@dataclass(frozen=True)
class TritonModel:
    folder: Path
    version: str
    #: The file that Triton's onnxruntime backend would load, if the model is for that backend.
    graph: Path | None
    inputs: list[GraphTensor]
    outputs: list[GraphTensor]
    max_batch_size: int | None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def returns_logits(self) -> bool:
        return {"input_ids", "logits"} <= {tensor.name for tensor in self.inputs + self.outputs}


def find_logits_model(path: Path, name: str | None) -> TritonModel:
    """The named model, or else the only language model; one with a cache before one without."""
    folders = [folder for folder in triton_models_at(path) if not is_converted(folder)]
    names = ", ".join(folder.name for folder in folders) or "none"
    if name is not None:
        if named := [folder for folder in folders if folder.name == name]:
            return read_model(named[0])
        raise SetupError(f"{path} has no model {quoted(name)}. Its models are: {names}.")

    models = [model for model in _readable(folders) if model.returns_logits]
    cached = [m for m in models if any(tensor.name.startswith("past") for tensor in m.inputs)]
    match cached or models:
        case [model]:
            return model
        case []:
            raise SetupError(
                f"No model in {path} takes input_ids and returns logits, by its ONNX file or its "
                f"{CONFIG_FILE}. Its models are: {names}."
            )
        case several:
            raise SetupError(
                f"{path} has several language models. Pick one with --logits-model: "
                f"{', '.join(model.name for model in several)}."
            )


def _readable(folders: list[Path]) -> Iterator[TritonModel]:
    for folder in folders:
        try:
            yield read_model(folder)
        except SetupError as error:
            logger.warning("Passing over %s. %s", folder.name, error)


def read_model(folder: Path, version: str = "") -> TritonModel:
    """Without a version, the one that answers a call that names none."""
    config = read_config(folder) if (folder / CONFIG_FILE).exists() else ModelConfig()
    version = version or next((each.name for each in served_versions(folder)[-1:]), "")
    graph = _graph_path(folder / version, config)
    batch = (None,) if config.max_batch_size else ()
    inputs = [
        _tensor(tensor, batch)
        for tensor in config.input
        if not tensor.optional or tensor.name in ROLES
    ]
    outputs = [_tensor(tensor, batch) for tensor in config.output]
    if graph is not None and not (inputs and outputs):
        declared_inputs, declared_outputs = declared_tensors(load_graph(graph))
        inputs, outputs = inputs or declared_inputs, outputs or declared_outputs
    is_completed = not (config.input or config.output)
    max_batch_size = config.max_batch_size or (_COMPLETED_MAX_BATCH_SIZE if is_completed else None)
    return TritonModel(folder, version, graph, inputs, outputs, max_batch_size)


def _graph_path(version: Path, config: ModelConfig) -> Path | None:
    if config.backend not in ("", "onnxruntime") or config.platform not in ("", "onnxruntime_onnx"):
        return None
    path: Path = version / (config.default_model_filename or GRAPH_FILE)
    # A graph with external data may be a folder of that name.
    path = path / GRAPH_FILE if path.is_dir() else path
    is_onnx = config.backend or config.platform or path.suffix == ".onnx"
    return path if is_onnx and path.is_file() else None


def _tensor(declared: ModelInput, batch: tuple[None, ...]) -> GraphTensor:
    name = DataType.Name(declared.data_type).removeprefix("TYPE_")
    dtype = np.dtype(triton_to_np_dtype(name) or object)
    shape = tuple(size if size > 0 else None for size in declared.dims)
    return GraphTensor(name=declared.name, dtype=dtype.name, shape=batch + shape)
