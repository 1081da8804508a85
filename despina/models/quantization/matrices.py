"""Weight matrices in the data file, float32 or quantised, and the nodes that read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.models.quantization.gptq import Samples, round_rows
from despina.models.quantization.rtn import Format, Quantized, quantize
from despina.models.writer import MICROSOFT, Extent, GraphWriter
from despina.protocol.step import Floats

#: Lets `MatMulNBits` round its input to 8 bits, block by block.
_INT8_ACCURACY = 4
#: Keeps the working arrays in the CPU's cache.
_FEW_ROWS = 128
#: For feedback rounding, which steps through the columns in Python.
_MANY_ROWS = 2048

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
    zero_points: Extent | None = None

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        if self.form.rotated:
            inputs = self.writer.add(schema.hadamard(inputs, f"{output}.rotated_input"))
        weights = self._views(output, [self._blocks, self._block_bytes])
        if not self.is_standard:
            return schema.block_matmul(
                [inputs, *weights],
                output,
                shape=self.shape,
                bits=self.form.bits,
                block_size=self.form.block_size,
            )
        return helper.make_node(
            "MatMulNBits",
            [inputs, *weights],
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
        assert self.is_standard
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
        codes, scales, *zero_points = self._views(name, [self._blocks, self._block_bytes])
        form = self.form
        return schema.ExpertMatrices(
            codes, bias, scales, form.bits, form.block_size, form.rotated, *zero_points
        )

    @property
    def is_standard(self) -> bool:
        """Whether ONNX Runtime's own operators read it. Only then can rows be looked up."""
        return self.form.bits in (4, 8) and not self.zero_points

    @property
    def _blocks(self) -> int:
        return -(-self.shape[1] // self.form.block_size)

    @property
    def _block_bytes(self) -> int:
        return self.form.block_size * self.form.bits // 8

    def _views(self, name: str, row_shape: list[int]) -> list[str]:
        """The codes, the scales, and the zero points if there are any."""
        rows, by_block = self.shape[0], {"scales": self.scales, "zero_points": self.zero_points}
        return [self.writer.view(f"{name}.weight", self.codes, [rows, *row_shape])] + [
            self.writer.view(f"{name}.{part}", extent, [rows, self._blocks])
            for part, extent in by_block.items()
            if extent
        ]


Matrix = FloatMatrix | QuantizedMatrix


def store_matrix(
    writer: GraphWriter,
    read_rows: RowReader,
    shape: tuple[int, int],
    quantized: bool,
    samples: Iterable[Samples] | None = None,
) -> Matrix:
    """Stores rows as `read_rows(at_once)` gives them. Only their scales are held in memory.

    A quantised matrix gets 8 bits, or 4 if there are `samples` to fit them to.
    """
    if not quantized:
        return FloatMatrix(writer, shape, writer.store(read_rows(_FEW_ROWS)))
    form = Format.choose(8 if samples is None else 4, shape[1])
    if samples is None:
        parts: Iterable[Quantized] = (quantize(rows, form) for rows in read_rows(_FEW_ROWS))
    else:
        parts = round_rows(read_rows(_MANY_ROWS), samples, form)
    return store_quantized(writer, parts, shape, form)


def store_quantized(
    writer: GraphWriter, parts: Iterable[Quantized], shape: tuple[int, int], form: Format
) -> QuantizedMatrix:
    """Each part is some rows. Either all have zero points, or none."""
    scales, zero_points = [], []

    def codes() -> Iterator[NDArray[np.uint8]]:
        for part in parts:
            scales.append(part.scales)
            if part.zero_points is not None:
                zero_points.append(part.zero_points)
            yield part.codes

    stored_codes, stored_scales = writer.store(codes()), writer.store(scales)
    stored_zero_points = writer.store(zero_points) if zero_points else None
    return QuantizedMatrix(writer, shape, form, stored_codes, stored_scales, stored_zero_points)
