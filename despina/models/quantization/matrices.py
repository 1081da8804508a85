"""Weight matrices in the data file, float32 or quantised, and the nodes that read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.models.quantization.gptq import Gptq
from despina.models.quantization.rtn import Format, quantize
from despina.models.writer import MICROSOFT, Extent, GraphWriter
from despina.protocol.step import Floats

#: Lets `MatMulNBits` round its input to 8 bits, block by block.
_INT8_ACCURACY = 4
#: Keeps the working arrays in the CPU's cache.
_FEW_ROWS = 128
#: For feedback rounding, which steps through the columns in Python.
_MANY_ROWS = 4096

#: Gives a matrix's rows, at most so many at once.
RowReader = Callable[[int], Iterable[Floats]]


@dataclass(frozen=True)
class FloatMatrix:
    writer: GraphWriter
    shape: tuple[int, int]
    values: Extent

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        weight = self.writer.view(f"{output}.weight", self.values, self.shape)
        return helper.make_node("Gemm", [inputs, weight], [output], output, transB=1)

    def look_up(self, ids: str, name: str) -> str:
        table = self.writer.view(f"{name}.weight", self.values, self.shape)
        return self.writer.op("Gather", [table, ids], name)

    def of_experts(self, name: str, bias: str = "") -> schema.ExpertMatrices:
        return schema.ExpertMatrices(self.writer.view(name, self.values, self.shape), bias)


@dataclass(frozen=True)
class QuantizedMatrix:
    writer: GraphWriter
    shape: tuple[int, int]
    form: Format
    codes: Extent
    scales: Extent

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        if self.form.rotated:
            inputs = self.writer.add(schema.hadamard(inputs, f"{output}.rotated_input"))
        return helper.make_node(
            "MatMulNBits",
            [inputs, *self._views(output, [self._blocks, self._block_bytes])],
            [output],
            output,
            domain=MICROSOFT,
            N=self.shape[0],
            K=self.shape[1],
            bits=self.form.bits,
            block_size=self.form.block_size,
            accuracy_level=_INT8_ACCURACY,
        )

    def look_up(self, ids: str, name: str) -> str:
        codes, scales = self._views(name, [self._blocks * self._block_bytes])
        rows = self.writer.op(
            "GatherBlockQuantized",
            [codes, ids, scales],
            name,
            domain=MICROSOFT,
            bits=self.form.bits,
            block_size=self.form.block_size,
            gather_axis=0,
            quantize_axis=1,
        )
        if self.form.rotated:
            return self.writer.add(schema.hadamard(rows, f"{name}.unrotated"))
        # The last block may be padded.
        bounds = {"start": 0, "end": self.shape[1], "axis": 1}
        names = [self.writer.constant(f"{name}.{k}", np.array([v])) for k, v in bounds.items()]
        return self.writer.op("Slice", [rows, *names], f"{name}.trimmed")

    def of_experts(self, name: str, bias: str = "") -> schema.ExpertMatrices:
        codes, scales = self._views(name, [self._blocks, self._block_bytes])
        form = self.form
        return schema.ExpertMatrices(codes, bias, scales, form.bits, form.block_size, form.rotated)

    @property
    def _blocks(self) -> int:
        return -(-self.shape[1] // self.form.block_size)

    @property
    def _block_bytes(self) -> int:
        return self.form.block_size * self.form.bits // 8

    def _views(self, name: str, row_shape: list[int]) -> tuple[str, str]:
        return (
            self.writer.view(f"{name}.weight", self.codes, [self.shape[0], *row_shape]),
            self.writer.view(f"{name}.scales", self.scales, [self.shape[0], self._blocks]),
        )


Matrix = FloatMatrix | QuantizedMatrix


def store_matrix(
    writer: GraphWriter,
    read_rows: RowReader,
    shape: tuple[int, int],
    quantized: bool,
    inputs: Floats | None = None,
) -> Matrix:
    """Stores rows as `read_rows(at_once)` gives them. Only their scales are held in memory.

    A quantised matrix gets 8 bits, or 4 if there are samples of its `inputs` to fit them to.
    With `inputs` that have no rows it gets 4 as well, and each weight is rounded by itself.
    """
    if not quantized:
        return FloatMatrix(writer, shape, writer.store(read_rows(_FEW_ROWS)))
    form = Format.choose(8 if inputs is None else 4, shape[1])
    if inputs is None or not len(inputs):
        parts = (quantize(rows, form) for rows in read_rows(_FEW_ROWS))
    else:
        rounding = Gptq(inputs, form)
        parts = (rounding(rows) for rows in read_rows(_MANY_ROWS))
    scales = []

    def codes() -> Iterator[NDArray[np.uint8]]:
        for part in parts:
            scales.append(part.scales)
            yield part.codes

    stored_codes = writer.store(codes())
    return QuantizedMatrix(writer, shape, form, stored_codes, writer.store(scales))
