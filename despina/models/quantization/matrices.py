"""Weight matrices in the data file, float32 or quantised, and the nodes that read them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
from onnx import NodeProto, helper

from despina.kernels import schema
from despina.kernels.panels import PANEL, Bytes, PackedRows
from despina.models.quantization.blocks import BlockFormat, Blocks, Rotation, Rows, as_floats
from despina.models.quantization.gptq import Samples, round_rows
from despina.models.quantization.rtn import Format, Quantized, quantize
from despina.models.writer import MICROSOFT, Extent, GraphWriter

#: Lets `MatMulNBits` round its input to 8 bits, block by block.
_INT8_ACCURACY = 4
#: These keep the working arrays in the CPU's cache: of floats, and of codes.
_FEW_ROWS, _FEW_CODE_ROWS = 128, 512
#: For feedback rounding, which steps through the columns in Python.
_MANY_ROWS = 2048
#: Weights that come this narrow are kept even when 4 bits are asked for.
_MAX_NARROW_BITS = 5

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

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        if self.form.rotated:
            inputs = self.writer.add(schema.hadamard(inputs, f"{output}.rotated_input"))
        weights = self._views(output, [self._blocks, self._block_bytes])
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

    def _views(self, name: str, row_shape: list[int]) -> list[str]:
        rows = self.shape[0]
        return [
            self.writer.view(f"{name}.weight", self.codes, [rows, *row_shape]),
            self.writer.view(f"{name}.scales", self.scales, [rows, self._blocks]),
        ]


@dataclass(frozen=True)
class PanelMatrix:
    """Experts, and weights that came quantised. The kernel reads them where they are stored."""

    writer: GraphWriter
    shape: tuple[int, int]
    form: BlockFormat
    panels: Extent
    is_gated: bool
    #: As in `Format`. Only experts are.
    rotated: bool = False

    def multiply(self, inputs: str, output: str) -> NodeProto:
        """`inputs @ matrix.T`"""
        if self.form.column_order:
            order = np.array(self.form.column_order, np.int32)
            names = [inputs, self.writer.constant(f"{output}.order", order)]
            inputs = self.writer.op("Gather", names, f"{output}.ordered_input", axis=1)
        if rotation := self.form.rotation:
            inputs = self._rotate(self._sign(inputs, rotation, output), rotation, output)
        panels = self._view(output)
        return schema.panel_matmul(inputs, panels, output, self.shape, self.form, self.is_gated)

    def look_up(self, ids: str, name: str) -> str:
        node = schema.panel_gather(ids, self._view(name), name, self.shape, self.form)
        rows = self.writer.add(node)
        if rotation := self.form.rotation:
            return self._sign(self._rotate(rows, rotation, name), rotation, name)
        return rows

    def of_experts(self, name: str, bias: str = "") -> schema.ExpertMatrices:
        return schema.ExpertMatrices(self._view(name), bias, rotated=self.rotated, form=self.form)

    def _sign(self, rows: str, rotation: Rotation, name: str) -> str:
        signs = self.writer.constant(f"{name}.signs", rotation.factors())
        return self.writer.op("Mul", [rows, signs], f"{name}.signed")

    def _rotate(self, rows: str, rotation: Rotation, name: str) -> str:
        size = self.writer.constant(f"{name}.run_size", np.array([rotation.size]))
        return self.writer.add(schema.hadamard(rows, f"{name}.rotated", size))

    def _view(self, name: str) -> str:
        return self.writer.view(f"{name}.weight", self.panels, [self.panels.length])


Matrix = FloatMatrix | QuantizedMatrix | PanelMatrix


def store_matrix(
    writer: GraphWriter,
    read_rows: RowReader,
    shape: tuple[int, int],
    quantized: bool,
    samples: Iterable[Samples] | None = None,
    form: BlockFormat | None = None,
    fine: bool = False,
    *,
    num_experts: int = 1,
    is_gated: bool = False,
) -> Matrix:
    """Stores rows as `read_rows(at_once)` gives them. Only their scales are held in memory.

    A quantised matrix gets 8 bits, or 4 if there are `samples` to fit them to. But if its rows
    come as blocks that `form` holds, in no more bits than that, they are kept as they are.
    Each expert's rows are then laid out apart, and a gate's rows beside their partners.
    """
    if not quantized:
        return FloatMatrix(writer, shape, writer.store(map(as_floats, read_rows(_FEW_ROWS))))
    if form and form.rotation and num_experts > 1:
        form = None  # Experts' inputs are inside one operator, where nothing rotates them so.
    together = shape[0] // num_experts if is_gated or num_experts > 1 else PANEL
    if form and (samples is None or form.bits <= _MAX_NARROW_BITS):
        kept = (cast(Blocks, rows).widened(form).packed() for rows in read_rows(_FEW_CODE_ROWS))
        panels = _in_panels(kept, form, together, is_gated)
        return PanelMatrix(writer, shape, form, writer.store(panels), is_gated)
    own = Format.choose(8 if samples is None else 4, shape[1], fine)
    if samples is None:
        parts: Iterable[Quantized] = (
            quantize(as_floats(rows), own) for rows in read_rows(_FEW_ROWS)
        )
    else:
        parts = round_rows(map(as_floats, read_rows(_MANY_ROWS)), samples, own)
    if num_experts == 1:
        return store_quantized(writer, parts, shape, own)
    form = BlockFormat(own.bits, shape[1] if own.by_row else own.block_size)
    panels = _in_panels((_packed(part, own) for part in parts), form, together, is_gated)
    return PanelMatrix(writer, shape, form, writer.store(panels), is_gated, own.rotated)


def _packed(part: Quantized, form: Format) -> PackedRows:
    scales = part.scales[:, :1] if form.by_row else part.scales
    lanes = np.ascontiguousarray(part.codes).view(np.uint32).reshape(*scales.shape, -1)
    return PackedRows(scales[..., None].astype(np.float16), [lanes])


def _in_panels(
    chunks: Iterable[PackedRows], form: BlockFormat, together: int, is_gated: bool
) -> Iterator[Bytes]:
    """Rows wait until they are a multiple of `together` or the last."""
    waiting: list[PackedRows] = []

    def lay_out() -> Bytes:
        rows = PackedRows.join(waiting)
        waiting.clear()
        count, num_spans = rows.floats.shape[:2]
        shape = form.panels_shape(count, num_spans * form.span)
        return rows.fill(np.zeros(shape, np.uint8), is_gated)

    num_rows = 0
    for chunk in chunks:
        waiting.append(chunk)
        num_rows += len(chunk.floats)
        if num_rows % together == 0:
            yield lay_out()
    if waiting:
        yield lay_out()


def store_quantized(
    writer: GraphWriter, parts: Iterable[Quantized], shape: tuple[int, int], form: Format
) -> QuantizedMatrix:
    """Each part is some rows."""
    scales = []

    def codes() -> Iterator[Bytes]:
        for part in parts:
            scales.append(part.scales)
            yield part.codes

    return QuantizedMatrix(writer, shape, form, writer.store(codes()), writer.store(scales))
