"""Reads a stored graph and its weights without holding them in memory."""

import math
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from despina.errors import SetupError, quoted
from despina.kernels import schema

_LOOKUPS = ("Gather", "GatherBlockQuantized", schema.PANEL_GATHER, "PackedGather")


def read_graph(graph: Path) -> onnx.ModelProto:
    try:
        return onnx.load(graph, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise _damaged(graph) from error


def data_file(graph: Path, location: str) -> Path:
    """The real path of an external data file, which must be named from the graph's folder."""
    name = PurePosixPath(location)
    if name.is_absolute() or ".." in name.parts:
        raise SetupError(
            f"{graph} takes weights from {quoted(location)}, outside its own folder. "
            "Export the model again with its data beside it."
        )
    beside_link = graph.parent / name
    return (beside_link if beside_link.exists() else graph.resolve().parent / name).resolve()


def data_files(graph: Path, tensors: Iterable[onnx.TensorProto]) -> list[Path]:
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return [data_file(graph, location) for location in sorted(locations)]


def read_tensor(graph: Path, tensor: onnx.TensorProto) -> NDArray[Any]:
    """A flat view of an initializer. External data stays mapped only while the view lives."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor).reshape(-1)
    place = {entry.key: entry.value for entry in tensor.external_data}
    file = data_file(graph, place["location"])
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    try:
        return np.memmap(file, dtype, "r", int(place.get("offset", 0)), int(np.prod(tensor.dims)))
    except (OSError, ValueError) as error:
        raise _damaged(file) from error


def map_file(path: Path, is_writable: bool = False, fits: bool = True) -> NDArray[np.uint8]:
    """On huge pages, where the file system has them and the file `fits` in memory."""
    mode, access = ("r+b", mmap.ACCESS_WRITE) if is_writable else ("rb", mmap.ACCESS_READ)
    with path.open(mode) as file:
        mapping = mmap.mmap(file.fileno(), 0, access=access)
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE if fits else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def weight_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """In bytes, by name. A table whose rows are only looked up stays on disk, and is left out."""
    nodes = (node for each in all_graphs(graph) for node in each.node)
    read = {name for node in nodes if node.op_type not in _LOOKUPS for name in node.input}
    dtype_of = onnx.helper.tensor_dtype_to_np_dtype
    return {
        tensor.name: math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
        for tensor in graph.initializer
        if tensor.name in read
    }


def evictable_bytes(graph: onnx.GraphProto) -> int:
    """Of experts that are run where they are stored. A prompt needs one layer's all at once."""
    sizes = weight_sizes(graph)
    mapped = (n for n in graph.node if n.op_type == schema.EXPERTS and not any(n.input[7:]))
    return sum(sorted(sizes[node.input[5]] + sizes[node.input[6]] for node in mapped)[:-1])


def weights_bytes(graph: Path) -> int:
    """About what the weights take in memory once the graph is loaded."""
    return sum(weight_sizes(read_graph(graph).graph).values())


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and every branch inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is missing or damaged. Convert the model again.")
