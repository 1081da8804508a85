"""What a layer builds with: a decoder's graph so far, and the checkpoint's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.models.quantization.calibration import Calibration
from despina.models.quantization.gptq import Samples
from despina.models.quantization.matrices import Matrix, RowReader, store_matrix
from despina.models.readers.weights import Weights, in_chunks
from despina.models.writer import GraphWriter
from despina.protocol.step import Floats


class Values(NamedTuple):
    """A float tensor of the graph, whose first axis runs over the tokens."""

    name: str
    width: int


class Module(Protocol):
    """A part of a model. Each is a frozen dataclass that holds only what the config says."""

    def emit(self, graph: "Graph", x: Values, scope: str) -> Values:
        """Adds the nodes that compute it. Its weights' names begin with `scope`."""


class Graph:
    """With `quantize`, weights get 8 bits. With `calibration` too, those in the layers get 4."""

    def __init__(self, weights: Weights, writer: GraphWriter, quantize: bool) -> None:
        self.weights = weights
        self.writer = writer
        self.quantize = quantize
        self.calibration: Calibration | None = None
        #: The tensors of `once`, by their keys' `repr`.
        self.shared: dict[str, str] = {}
        self.num_names = 0

    def new_name(self, hint: str) -> str:
        self.num_names += 1
        return f"{hint}.{self.num_names}"

    def once(self, key: object, emit: Callable[[], str]) -> str:
        """A tensor that several layers read, emitted for the first of them. `key` describes it."""
        if repr(key) not in self.shared:
            self.shared[repr(key)] = emit()
        return self.shared[repr(key)]

    def constant(self, values: NDArray[Any]) -> str:
        return self.writer.constant(self.new_name("constant"), values)

    def parameter(self, name: str, *shape: int) -> str:
        """One of the checkpoint's small tensors, as it is."""
        return self.writer.constant(name, self.weights.whole(name, shape))

    def op(self, op_type: str, x: Values, *others: Values | str, **attributes: Any) -> Values:
        """An operator whose result is as wide as `x`."""
        inputs = [each if isinstance(each, str) else each.name for each in (x, *others)]
        return x._replace(
            name=self.writer.op(op_type, inputs, self.new_name(op_type), **attributes)
        )

    def scale(self, x: Values, factor: ArrayLike) -> Values:
        if np.all(np.equal(factor, 1)):
            return x
        return self.op("Mul", x, self.constant(np.array(factor, np.float32)))

    def reshape(self, x: Values, *row_shape: int) -> Values:
        shape = self.constant(np.array([-1, *row_shape]))
        return self.op("Reshape", x, shape)._replace(width=row_shape[-1])

    def split(self, x: Values, widths: Sequence[int]) -> list[Values]:
        parts = [Values(self.new_name("part"), width) for width in widths]
        names = [part.name for part in parts]
        if len(set(widths)) == 1:
            self.writer.op("Split", [x.name], *names, axis=-1, num_outputs=len(parts))
        else:
            self.writer.op("Split", [x.name, self.constant(np.array(widths))], *names, axis=-1)
        return parts

    def linear(self, x: Values, modules: Mapping[str, int], bias: bool = False) -> Values:
        """One matmul for linear modules side by side, each given with its number of outputs."""
        output = Values(next(iter(modules)), sum(modules.values()))
        node = self._multiply(x, partial(self._rows, modules, x.width), output)
        schema.tag_projection(node, modules)
        self.writer.add(node)
        # Transformers starts a bias that the checkpoint lacks at zero.
        if not (bias and any(f"{module}.bias" in self.weights for module in modules)):
            return output
        biases = [self.weights.whole(f"{name}.bias", (width,)) for name, width in modules.items()]
        return self.op("Add", output, self.constant(np.concatenate(biases)))

    def reordered_linear(
        self, x: Values, modules: Mapping[str, int], order: NDArray[np.intp]
    ) -> Values:
        """As `linear`, with the outputs in another order. No adapter can be applied to it."""
        output = Values(next(iter(modules)), len(order))
        matrix = np.concatenate(list(self._rows(modules, x.width, output.width)))[order]
        self.writer.add(self._multiply(x, partial(in_chunks, matrix), output))
        return output

    def table(self, read_rows: RowReader, shape: tuple[int, int]) -> Matrix:
        """A matrix with a row for each token of the vocabulary. It never gets under 8 bits."""
        return store_matrix(self.writer, read_rows, shape, self.quantize)

    def _multiply(self, x: Values, read_rows: RowReader, output: Values) -> NodeProto:
        writer, name, shape = self.writer, output.name, (output.width, x.width)
        if not self.quantize:
            matrix = np.concatenate(list(read_rows(output.width)))
            weight = writer.view(f"{name}.weight", writer.store([matrix.T]), shape[::-1])
            return helper.make_node("MatMul", [x.name, weight], [name], name)
        samples = _samples(self.calibration, x, output) if self.calibration else None
        return store_matrix(writer, read_rows, shape, True, samples).multiply(x.name, name)

    def _rows(self, modules: Mapping[str, int], inputs: int, at_once: int) -> Iterator[Floats]:
        for module, outputs in modules.items():
            yield from self.weights.chunks(f"{module}.weight", (outputs, inputs), at_once)


def _samples(calibration: Calibration, x: Values, output: Values) -> Iterator[Samples]:
    yield Samples(calibration.values(x.name)[0], output.width)
