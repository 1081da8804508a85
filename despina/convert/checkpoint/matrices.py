"""Weight matrices in the data file, float32 or quantised, and the nodes that read them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from despina.contract.step import Floats
from despina.convert.checkpoint.quantize import BLOCK_SIZES, Bits, quantize
from despina.convert.checkpoint.writer import MICROSOFT, Extent, GraphWriter

#: Lets `MatMulNBits` round its input to 8 bits, block by block.
_INT8_ACCURACY = 4


@dataclass(frozen=True)
class FloatMatrix:
    writer: GraphWriter
    shape: tuple[int, int]
    values: Extent

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        weight = self.writer.view(f"{output}.weight", self.values, self.shape)
        return helper.make_node("Gemm", [inputs, weight], [output], output, transB=1)

    def look_up(self, ids: str, output: str) -> str:
        table = self.writer.view(f"{output}.weight", self.values, self.shape)
        return self.writer.op("Gather", [table, ids], output)


@dataclass(frozen=True)
class QuantizedMatrix:
    writer: GraphWriter
    shape: tuple[int, int]
    bits: Bits
    codes: Extent
    scales: Extent

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        (rows, columns), block_size = self.shape, BLOCK_SIZES[self.bits]
        return helper.make_node(
            "MatMulNBits",
            [inputs, *self._views(output, [self._blocks, block_size * self.bits // 8])],
            [output],
            output,
            domain=MICROSOFT,
            K=columns,
            N=rows,
            bits=self.bits,
            block_size=block_size,
            accuracy_level=_INT8_ACCURACY,
        )

    def look_up(self, ids: str, output: str) -> str:
        columns, block_size = self.shape[1], BLOCK_SIZES[self.bits]
        codes, scales = self._views(output, [self._blocks * block_size * self.bits // 8])
        rows = self.writer.op(
            "GatherBlockQuantized",
            [codes, ids, scales],
            f"{output}.padded" if columns % block_size else output,
            domain=MICROSOFT,
            bits=self.bits,
            block_size=block_size,
            gather_axis=0,
            quantize_axis=1,
        )
        if rows == output:
            return output
        bounds = {"start": 0, "end": columns, "axis": 1}
        names = [self.writer.constant(f"{output}.{k}", np.array([v])) for k, v in bounds.items()]
        return self.writer.op("Slice", [rows, *names], output)

    @property
    def _blocks(self) -> int:
        return -(-self.shape[1] // BLOCK_SIZES[self.bits])

    def _views(self, name: str, row_shape: list[int]) -> tuple[str, str]:
        return (
            self.writer.view(f"{name}.weight", self.codes, [self.shape[0], *row_shape]),
            self.writer.view(f"{name}.scales", self.scales, [self.shape[0], self._blocks]),
        )


Matrix = FloatMatrix | QuantizedMatrix


def store_matrix(
    writer: GraphWriter,
    chunks: Iterable[Floats],
    shape: tuple[int, int],
    bits: Bits | None,
    importance: Floats | None = None,
) -> Matrix:
    """Stores the rows in `chunks` as they come. Only their scales are held in memory."""
    if bits is None:
        return FloatMatrix(writer, shape, writer.store(chunks))
    scales = []

    def codes() -> Iterator[NDArray[np.uint8]]:
        for chunk in chunks:
            quantized = quantize(chunk, bits, importance)
            scales.append(quantized.scales)
            yield quantized.codes

    stored_codes = writer.store(codes())
    return QuantizedMatrix(writer, shape, bits, stored_codes, writer.store(scales))
