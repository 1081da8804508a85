"""What a layer builds with: a decoder's graph so far, and the checkpoint's weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.kernels.panels import PANEL
from despina.models.quantization.blocks import BlockFormat, Rows, as_floats, in_chunks
from despina.models.quantization.calibration import Calibration
from despina.models.quantization.gptq import Samples
from despina.models.quantization.matrices import Matrix, RowReader, store_matrix
from despina.models.readers.weights import Weights
from despina.models.writer import GraphWriter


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

    def __init__(
        self, weights: Weights, writer: GraphWriter, quantize: bool, fine: bool = False
    ) -> None:
        self.weights = weights
        self.writer = writer
        self.quantize = quantize
        #: More scales: closer to the original, and slower.
        self._fine = fine
        self.calibration: Calibration | None = None
        #: Whether the inputs of `schema.media_inputs` may be read.
        self.has_media = False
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

    def linear(
        self, x: Values, modules: Mapping[str, int], bias: bool = False, is_gated: bool = False
    ) -> Values:
        """The outputs of linear modules side by side, each given with its number of them.

        `is_gated` says that their first half will gate the second, which changes only the speed.
        """

        def read_rows(module: str, at_once: int) -> Iterator[Rows]:
            return self.weights.rows(f"{module}.weight", (modules[module], x.width), at_once)

        output = self._project(x, modules, read_rows, takes_adapters=True, is_gated=is_gated)
        # Transformers starts a bias that the checkpoint lacks at zero.
        if not (bias and any(f"{module}.bias" in self.weights for module in modules)):
            return output
        biases = [self.weights.whole(f"{name}.bias", (width,)) for name, width in modules.items()]
        return self.op("Add", output, self.constant(np.concatenate(biases)))

    def reordered_linear(self, x: Values, orders: Mapping[str, NDArray[np.intp]]) -> Values:
        """As `linear`, with each module's outputs in another order. No adapter can be applied."""
        modules = {module: len(order) for module, order in orders.items()}

        def read_rows(module: str, at_once: int) -> list[Rows]:
            shape = (modules[module], x.width)
            [matrix] = self.weights.rows(f"{module}.weight", shape, shape[0])
            return in_chunks(matrix[orders[module]], at_once)

        return self._project(x, modules, read_rows, takes_adapters=False)

    def table(
        self, read_rows: RowReader, shape: tuple[int, int], form: BlockFormat | None = None
    ) -> Matrix:
        """A matrix with a row for each token of the vocabulary. We never round it under 8 bits."""
        return store_matrix(self.writer, read_rows, shape, self.quantize, form=form)

    def _project(
        self,
        x: Values,
        modules: Mapping[str, int],
        read_rows: Callable[[str, int], Iterable[Rows]],
        takes_adapters: bool,
        is_gated: bool = False,
    ) -> Values:
        """One matmul for each run of modules whose weights come in one format."""
        parts = []
        for form, names in groupby(modules, self._form):
            run = {name: modules[name] for name in names}
            parts.append(part := Values(next(iter(run)), sum(run.values())))
            is_paired = is_gated and run == modules and part.width % PANEL == 0
            node = self._multiply(x, partial(_end_to_end, read_rows, run), part, form, is_paired)
            if takes_adapters:
                schema.tag_projection(node, run)
            self.writer.add(node)
        if len(parts) == 1:
            return parts[0]
        return self.op("Concat", *parts, axis=1)._replace(width=sum(modules.values()))

    def _form(self, module: str) -> BlockFormat | None:
        return self.weights.form([f"{module}.weight"], in_any_order=True) if self.quantize else None

    def _multiply(
        self,
        x: Values,
        read_rows: RowReader,
        output: Values,
        form: BlockFormat | None,
        is_gated: bool,
    ) -> NodeProto:
        writer, name, shape = self.writer, output.name, (output.width, x.width)
        if not self.quantize:
            matrix = np.concatenate([as_floats(rows) for rows in read_rows(output.width)])
            weight = writer.view(f"{name}.weight", writer.store([matrix.T]), shape[::-1])
            return helper.make_node("MatMul", [x.name, weight], [name], name)
        samples = _samples(self.calibration, x, output) if self.calibration else None
        stored = store_matrix(
            writer, read_rows, shape, True, samples, form, self._fine, is_gated=is_gated
        )
        return stored.multiply(x.name, name)


def _end_to_end(
    read_rows: Callable[[str, int], Iterable[Rows]], modules: Iterable[str], at_once: int
) -> Iterator[Rows]:
    for module in modules:
        yield from read_rows(module, at_once)


def _samples(calibration: Calibration, x: Values, output: Values) -> Iterator[Samples]:
    yield Samples(calibration.values(x.name)[0], output.width)
