"""An ONNX graph's files: choosing one, reading it, and laying it out with its external data."""

import shutil
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto

from despina.convert.imported.hints import GENAI_CONFIG, section
from despina.errors import SetupError, quoted
from despina.formats.imported import ORIGINAL_GRAPH_FILE, SIGNATURE_FILE
from despina.formats.manifest import GRAPH_FILE
from despina.models.readers.holes import TensorExtent, refuse_holes
from despina.runners.stock.signature import GraphTensor
from despina.runners.stored import all_graphs
from despina.sources.files import CODE_SUFFIXES, damaged
from despina.sources.source import Source

#: Which file a folder with several means. Exporters give these names to the unquantised graph.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")
REBUILT_DATA_FILE = "rebuilt.data"
_OUR_NAMES = (GRAPH_FILE, ORIGINAL_GRAPH_FILE, SIGNATURE_FILE, REBUILT_DATA_FILE)


def choose_graph(source: Source, wanted: str | None) -> str:
    graphs = sorted(name for name in source.files if name.endswith(".onnx"))
    if wanted is not None:
        choices = [[wanted], [name for name in graphs if PurePosixPath(name).name == wanted]]
    else:
        choices = [graphs, _named_by_genai(source)]
        choices += [[folder + name] for name in _USUAL_NAMES for folder in ("", "onnx/")]
    for names in choices:
        if len(names) == 1 and names[0] in source.files:
            return names[0]
    problem = f"has no single file {quoted(wanted)}" if wanted else "has several ONNX files"
    found = ", ".join(graphs) or "none found"
    raise SetupError(f"{source.origin} {problem}. Pick one with --onnx-file: {found}.")


def _named_by_genai(source: Source) -> list[str]:
    decoder = section(section(source.read_json(GENAI_CONFIG), "model"), "decoder")
    return [str(decoder["filename"])] if "filename" in decoder else []


def load_graph(path: Path) -> ModelProto:
    """Leaves external data where it is."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise damaged(path, "it is not an ONNX graph; a Git clone needs git lfs pull") from error
    if not model.graph.output:
        raise damaged(path, "its graph is empty")
    return model


def declared_tensors(model: ModelProto) -> tuple[list[GraphTensor], list[GraphTensor]]:
    """The inputs that must be fed, and the outputs."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [_tensor(value) for value in model.graph.input if value.name not in constants]
    return inputs, [_tensor(value) for value in model.graph.output]


def _tensor(value: ValueInfoProto) -> GraphTensor:
    declared = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type or TensorProto.STRING)
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
    return GraphTensor(name=value.name, dtype=dtype.name, shape=shape)


def has_float16(model: ModelProto) -> bool:
    tensors = (tensor for graph in all_graphs(model.graph) for tensor in graph.initializer)
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in tensors)


def replace_items(field: Any, items: Iterable[Any]) -> None:
    """A repeated field of messages cannot be assigned to."""
    del field[:]
    field.extend(items)


def external_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        attributes = [attribute.t for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *attributes):
            if tensor.data_location == TensorProto.EXTERNAL:
                yield tensor


def fetch_data(source: Source, graph_name: str, model: ModelProto) -> dict[str, Path]:
    """The graph's external data files, by the names that it knows them under, once found whole."""
    spans: dict[str, list[TensorExtent]] = {}
    for tensor in external_tensors(model):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        start = place.offset or 0
        span = TensorExtent(start, start + (place.length or 0), tensor.name, tensor.dims)
        spans.setdefault(place.location, []).append(span)
    names = {location: _data_name(source, graph_name, location) for location in spans}
    root = source.fetch(list(names.values()))
    for location, name in names.items():
        if (root / name).stat().st_size < (size := max(span.stop for span in spans[location])):
            raise damaged(root / name, f"its graph reads {size:,} bytes of it")
        refuse_holes(root / name, spans[location])
    # Zeros that reach past one of the graph's own tensors would have kept it from loading.
    for tensor in (each for graph in all_graphs(model.graph) for each in graph.initializer):
        if (data := tensor.raw_data).count(0) < len(data):
            span = TensorExtent(0, len(data), tensor.name, tensor.dims)
            refuse_holes(root / graph_name, [span], BytesIO(data))
    return {location: root / name for location, name in names.items()}


def _data_name(source: Source, graph_name: str, location: str) -> str:
    path = PurePosixPath(location)
    is_outside = path.is_absolute() or ".." in path.parts
    if is_outside or path.suffix in CODE_SUFFIXES or str(path) in _OUR_NAMES:
        raise SetupError(
            f"{graph_name} keeps weights in {quoted(location)}, which is outside its folder or "
            "could be taken for code. Save it again with its data in model.onnx_data."
        )
    name = str(PurePosixPath(graph_name).parent / path)
    if name not in source.files:
        raise SetupError(
            f"{graph_name} keeps its weights in {quoted(name)}, which {source.origin} does not "
            "have. Copy that file too."
        )
    return name


def lay_out(files: dict[str, Path], folder: Path, *, may_link: bool) -> None:
    """Puts a graph and its data in `folder`, as links where ONNX Runtime will follow them.

    It reads no data from outside the folder where the graph really is, which rules out links
    into the hub's cache, and links beside a graph that we wrote.
    """
    is_linked = may_link and not any(path.is_symlink() for path in files.values())
    for name, path in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_linked:
            target.symlink_to(path.resolve())
        else:
            shutil.copyfile(path, target)
