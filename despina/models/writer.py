"""Collects a graph's nodes, and streams its large tensors straight to the data file."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from despina.formats.manifest import GRAPH_FILE
from despina.kernels import schema

MICROSOFT = "com.microsoft"

DATA_FILE = f"{GRAPH_FILE}.data"
_ALIGNMENT = 64
#: Large writes let Linux cache the file on huge pages, on which it is then run.
_BUFFER_BYTES = 2**24
_IR_VERSION = 10
_OPSET = 21


class Extent(NamedTuple):
    """Where some values are in the data file."""

    offset: int
    length: int
    dtype: np.dtype[Any]


class _DataFile:
    """Is written by another thread, which takes about as long as making the weights does."""

    def __init__(self, path: Path) -> None:
        # Not emptied, since it may hold the layers of a conversion that was interrupted.
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", _BUFFER_BYTES)
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._waiting: list[memoryview] = []
        self.position = self._handed_over = 0

    def write(self, data: memoryview) -> None:
        self._waiting.append(data)
        self.position += data.nbytes
        if self.position - self._handed_over >= _BUFFER_BYTES:
            self._wait()
            self._writing = self._thread.submit(self._file.writelines, self._waiting)
            self._waiting, self._handed_over = [], self.position

    def flush(self) -> None:
        self._wait()
        self._file.writelines(self._waiting)
        self._file.flush()
        self._waiting, self._handed_over = [], self.position

    def seek(self, position: int) -> None:
        self.flush()
        self.position = self._handed_over = self._file.seek(position)

    def truncate(self) -> None:
        self.flush()
        self._file.truncate()

    def close(self) -> None:
        with self._file, self._thread:
            self.flush()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()


class GraphWriter:
    def __init__(self, folder: Path, data_file: str = DATA_FILE) -> None:
        self.folder = folder
        self.data_path = folder / data_file
        #: Each comes after those whose outputs it reads.
        self.nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []

    def __enter__(self) -> Self:
        self._data = _DataFile(self.data_path)
        return self

    def __exit__(self, *exception: object) -> None:
        self._data.close()

    @property
    def data_bytes(self) -> int:
        return self._data.position

    def add(self, node: NodeProto) -> str:
        """Returns the node's first output."""
        self.nodes.append(node)
        return str(node.output[0])

    def op(self, op_type: str, inputs: Sequence[str], *outputs: str, **attributes: Any) -> str:
        return self.add(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))

    def constant(self, name: str, values: NDArray[Any]) -> str:
        """A small tensor, kept in the graph's own file."""
        self._initializers.append(numpy_helper.from_array(values, name))
        return name

    def store(self, chunks: Iterable[NDArray[Any]]) -> Extent:
        """The chunks must not change afterwards."""
        self._data.write(memoryview(bytes(-self.data_bytes % _ALIGNMENT)))
        offset = self.data_bytes
        for chunk in chunks:
            self._data.write(np.ascontiguousarray(chunk).data)
        return Extent(offset, self.data_bytes - offset, chunk.dtype)

    def view(self, name: str, extent: Extent, shape: Sequence[int]) -> str:
        """A tensor over stored values. Two views of the same ones take no more room."""
        tensor = TensorProto(
            name=name,
            dims=shape,
            data_type=helper.np_dtype_to_tensor_dtype(extent.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        place = {"location": self.data_path.name, "offset": extent.offset, "length": extent.length}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._initializers.append(tensor)
        return name

    def flush(self) -> Path:
        """Lets others read what is stored so far. Returns the path that the graph will have."""
        self._data.flush()
        return self.folder / GRAPH_FILE

    def model(
        self,
        name: str = "unfinished",
        inputs: Sequence[ValueInfoProto] = (),
        outputs: Sequence[ValueInfoProto] = (),
    ) -> ModelProto:
        """A copy of the graph so far."""
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self._initializers)
        opsets = [
            helper.make_opsetid("", _OPSET),
            helper.make_opsetid(MICROSOFT, 1),
            schema.opset(),
        ]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="despina"
        )

    def restore(self, model: ModelProto, data_bytes: int) -> None:
        """Goes on from an earlier writer's `model` and `data_bytes`."""
        self.nodes, self._initializers = list(model.graph.node), list(model.graph.initializer)
        self._data.seek(data_bytes)

    def save(
        self,
        name: str,
        inputs: Sequence[ValueInfoProto],
        outputs: Sequence[ValueInfoProto],
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        model = self.model(name, inputs, outputs)
        helper.set_model_props(model, dict(metadata or {}))
        self._data.truncate()
        self.flush().write_bytes(model.SerializeToString())
