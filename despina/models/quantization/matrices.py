"""Weight matrices in the data file, float32 or quantised, and the nodes that read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from despina.kernels import schema
from despina.models.quantization.blocks import BlockFormat, Blocks, Rows, as_floats
from despina.models.quantization.gptq import Samples, round_rows
from despina.models.quantization.rtn import Format, Quantized, quantize
from despina.models.writer import MICROSOFT, Extent, GraphWriter

#: Lets `MatMulNBits` round its input to 8 bits, block by block.
_INT8_ACCURACY = 4
#: Keeps the working arrays in the CPU's cache.
_FEW_ROWS = 128
#: For feedback rounding, which steps through the columns in Python.
_MANY_ROWS = 2048
#: Weights that come this narrow are kept even when 4 bits are asked for. MXFP4 takes five.
_MAX_NARROW_BITS = 5
_BITS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)

#: Gives a matrix's rows, at most so many at once.
RowReader = Callable[[int], Iterable[Rows]]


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
    #: As in `BlockFormat`. Only `multiply` follows it.
    column_order: tuple[int, ...] | None = None

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        if self.column_order:
            order = self.writer.constant(f"{output}.order", np.array(self.column_order, np.int32))
            inputs = self.writer.op("Gather", [inputs, order], f"{output}.ordered_input", axis=1)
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
        if not self.is_standard:
            return self._look_up_in_steps(ids, name)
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
        """Whether ONNX Runtime's own operators read it."""
        return self.form.bits in (4, 8) and not self.zero_points

    def _look_up_in_steps(self, ids: str, name: str) -> str:
        """A code is a weighted sum of its run's bits, so a small matmul unpacks it exactly."""

        def step(op_type: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
            output = f"{name}.{len(self.writer.nodes)}"
            names = [
                each if isinstance(each, str) else self.writer.constant(f"{output}.{at}", each)
                for at, each in enumerate(inputs)
            ]
            return self.writer.op(op_type, names, output, **attributes)

        views = self._views(name, [self._blocks, self._block_bytes])
        packed, *by_block = (step("Gather", view, ids) for view in views)
        scales, *zero_points = (step("Unsqueeze", each, np.array([2])) for each in by_block)
        place_values = _place_values(self.form.bits)
        bits = step("Gather", _BITS_OF_BYTES, step("Cast", packed, to=TensorProto.INT32))
        runs = step("Reshape", bits, np.array([-1, len(place_values)]))
        shape = np.array([-1, self._blocks, self.form.block_size])
        codes = step("Reshape", step("MatMul", runs, place_values), shape)
        middle = np.array(2 ** (self.form.bits - 1), np.float32)
        weights = step("Mul", step("Sub", codes, zero_points[0] if zero_points else middle), scales)
        return step("Reshape", weights, np.array([-1, self.shape[1]]))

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


def _place_values(bits: int) -> NDArray[np.float32]:
    """What each bit of a packed run adds to each of its codes."""
    codes = np.eye(schema.run_length(bits), dtype=np.uint8)
    with_one_bit = np.vstack([codes << bit for bit in range(bits)])
    places = np.unpackbits(schema.pack_codes(with_one_bit, bits), axis=1)
    return places.T.astype(np.float32) @ with_one_bit


def store_matrix(
    writer: GraphWriter,
    read_rows: RowReader,
    shape: tuple[int, int],
    quantized: bool,
    samples: Iterable[Samples] | None = None,
    form: BlockFormat | None = None,
    fine: bool = False,
) -> Matrix:
    """Stores rows as `read_rows(at_once)` gives them. Only their scales are held in memory.

    A quantised matrix gets 8 bits, or 4 if there are `samples` to fit them to. But if its rows
    come as blocks that `form` holds, in no more bits than that, they are kept as they are.
    """
    if not quantized:
        return FloatMatrix(writer, shape, writer.store(map(as_floats, read_rows(_FEW_ROWS))))
    if form and (samples is None or form.bits <= _MAX_NARROW_BITS):
        kept = (_packed(rows, form) for rows in read_rows(_FEW_ROWS))
        matrix = store_quantized(writer, kept, shape, Format(form.bits, form.block_size, False))
        return replace(matrix, column_order=form.column_order)
    own = Format.choose(8 if samples is None else 4, shape[1], fine)
    if samples is None:
        parts: Iterable[Quantized] = (
            quantize(as_floats(rows), own) for rows in read_rows(_FEW_ROWS)
        )
    else:
        parts = round_rows(map(as_floats, read_rows(_MANY_ROWS)), samples, own)
    return store_quantized(writer, parts, shape, own)


def _packed(rows: Rows, form: BlockFormat) -> Quantized:
    assert isinstance(rows, Blocks)
    blocks = rows.widened(form)
    zero_points = blocks.zero_points if form.has_zero_points else None
    return Quantized.of_codes(blocks.by_block(), blocks.scales, zero_points, form.bits)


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
