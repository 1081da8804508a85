"""Safetensors checkpoints that come quantised: MXFP4, FP8, AWQ, GPTQ and compressed-tensors.

Each stores a matrix as a few tensors. A scheme puts those together again under the matrix's name.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from ml_dtypes import float4_e2m1fn
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from despina.errors import quoted
from despina.models.config import Config, ConfigError, Unsupported, explained_config_errors
from despina.models.quantization.blocks import (
    BlockFormat,
    Blocks,
    Codes,
    Rows,
    in_chunks,
    in_format,
)
from despina.models.readers.safetensors import FLOAT_TYPES, StoredTensor
from despina.models.readers.tensors import Computed, Tensor, transposed
from despina.protocol.step import Floats
from despina.sources.files import damaged
from despina.spellings import any_case

#: A module's tensors, by the last part of their names. What a scheme uses, it takes out.
Parts = dict[str, StoredTensor]

#: MXFP4's levels, doubled, are whole numbers up to 12, so five bits hold them exactly.
MXFP4 = BlockFormat(5, 32)
_MXFP4_CODES = (2 * np.arange(16, dtype=np.uint8).view(float4_e2m1fn).astype("f4") + 16).astype("B")

_FP8, _INT32 = ("F8_E4M3", "F8_E5M2"), ("I32",)
#: Where each of the eight values in one of AWQ's words is.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_MIN_BLOCK, _MAX_BLOCK = 32, 128
#: For servers that round activations or the KV cache with fixed scales. Ours are found as it runs.
_RUNTIME_SCALES = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_scale|input_zero_point|input_scale_ub)$"
)


def mxfp4_blocks(levels: Codes, exponents: Codes) -> Blocks:
    """`levels` are 4-bit floats, one to a byte, and each 32 of them have a biased exponent."""
    return Blocks.symmetric(MXFP4, _MXFP4_CODES[levels], np.exp2(exponents - np.float32(128)))


class Scheme(BaseModel):
    """A config's `quantization_config`."""

    quant_method: str

    def unpack(self, stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
        modules: dict[str, Parts] = {}
        for name, tensor in stored.items():
            if not _RUNTIME_SCALES.search(name):
                module, dot, part = name.rpartition(".")
                modules.setdefault(module + dot, {})[part] = tensor
        tensors: dict[str, Tensor] = {}
        for module, parts in modules.items():
            path = next(iter(parts.values())).path
            try:
                matrices = self.matrices(parts)
            except (KeyError, ValueError, ZeroDivisionError) as error:
                problem = f"the blocks and scales of {module.rstrip('.')} do not match"
                raise damaged(path, problem) from error
            tensors |= {module + part: tensor for part, tensor in {**parts, **matrices}.items()}
        return tensors

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        raise NotImplementedError


class _Mxfp4(Scheme):
    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        names = {part[:-7] for part in parts if part.endswith(("_blocks", "_scales"))}
        return {
            name: self._experts(parts.pop(f"{name}_blocks"), parts.pop(f"{name}_scales"))
            for name in names
        }

    def _experts(self, pairs: StoredTensor, exponents: StoredTensor) -> Tensor:
        num_experts, outputs, num_blocks = exponents.shape
        _require(pairs.shape == (*exponents.shape, MXFP4.block_size // 2))

        def chunks(rows: int) -> Iterator[Rows]:
            for some in _slices(num_experts, rows):
                levels = _unpacked(pairs.read(("U8",), some), 4)
                levels = levels.reshape(*levels.shape[:2], -1)
                yield mxfp4_blocks(levels, exponents.read(("U8",), some))

        shape = (num_experts, outputs, num_blocks * MXFP4.block_size)
        # An unquantised checkpoint has [experts, inputs, outputs].
        return transposed(Computed(pairs.path, shape, MXFP4, chunks))


class _Fp8(Scheme):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        names = [name for name, part in parts.items() if part.dtype in _FP8]
        return {name: _scaled_floats(parts, name, self.weight_block_size) for name in names}


class _Awq(Scheme):
    bits: Literal[4] = 4
    version: Annotated[Literal["gemm"], any_case()] = "gemm"
    format: Annotated[Literal["gemm"], any_case()] = "gemm"
    zero_point: Literal[True] = True

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "qweight" not in parts:
            return {}
        words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
        (inputs, width), (num_groups, outputs) = words.shape, scales.shape
        _require(zeros.shape == (num_groups, width) and outputs == 8 * width)

        def by_output(tensor: StoredTensor) -> Codes:
            values = _unpacked(tensor.read(_INT32), 4).reshape(-1, width, 8)
            return values[..., _AWQ_PLACES].reshape(-1, outputs).T

        matrix = _integers(
            words.path,
            (outputs, inputs),
            self.bits,
            num_groups,
            codes=lambda: by_output(words),
            scales=lambda: scales.read(FLOAT_TYPES).T,
            zero_points=lambda: by_output(zeros),
        )
        return {"weight": matrix}


class _Gptq(Scheme):
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], any_case()] = "gptq"
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "qweight" not in parts:
            return {}
        words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
        # Modules may differ in their bits, so the shapes decide and not the config.
        (length, outputs), (num_groups, zeros_width) = words.shape, zeros.shape
        bits = 32 * zeros_width // outputs
        _require(scales.shape == (num_groups, outputs) and 32 * zeros_width == bits * outputs)

        def zero_points() -> Codes:
            stored = _unpacked(zeros.read(_INT32), bits).T
            # The first format stores each less one.
            return (stored + np.uint8(self.checkpoint_format == "gptq")) & np.uint8(2**bits - 1)

        matrix = _integers(
            words.path,
            (outputs, 32 * length // bits),
            bits,
            num_groups,
            codes=lambda: _unpacked(words.read(_INT32).T, bits),
            scales=lambda: scales.read(FLOAT_TYPES).T,
            zero_points=zero_points,
            groups=parts.pop("g_idx", None),
        )
        tensors = {"weight": matrix}
        # The first quantiser gave every module a bias of zeros.
        if "bias" in parts and not parts["bias"].read(FLOAT_TYPES).astype(np.float32).any():
            del parts["bias"]
        return tensors


_CompressedFormat = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"
]


class _CompressedWeights(BaseModel):
    num_bits: Literal[4, 8]
    block_structure: tuple[PositiveInt, PositiveInt] | None = None


class _CompressedGroup(BaseModel):
    format: _CompressedFormat | None = None
    weights: _CompressedWeights | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _Transforms(BaseModel, extra="forbid"):
    """Rotations that a server would have to apply. We take none."""


class _CompressedTensors(Scheme):
    format: _CompressedFormat
    config_groups: dict[str, _CompressedGroup] = Field(min_length=1)
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "weight_scale" not in parts:
            return {}
        if "weight_packed" in parts:
            return {"weight": self._packed(parts)}
        if parts["weight"].dtype in _FP8:
            tiles = (
                each.weights.block_structure for each in self.config_groups.values() if each.weights
            )
            return {"weight": _scaled_floats(parts, "weight", next(filter(None, tiles), None))}
        return {"weight": self._bytes(parts)}

    def _packed(self, parts: Parts) -> Tensor:
        words, zeros = parts.pop("weight_packed"), parts.pop("weight_zero_point", None)
        outputs, inputs = map(int, parts.pop("weight_shape").read(("I64", "I32")).ravel())
        [bits] = (each for each in (4, 8) if words.shape == (outputs, -(-inputs * each // 32)))
        scales = parts.pop("weight_scale")
        num_groups = _count_groups(scales, outputs)
        _require(not zeros or zeros.shape == (-(-outputs * bits // 32), num_groups))
        return _integers(
            words.path,
            (outputs, inputs),
            bits,
            num_groups,
            codes=lambda: _unpacked(words.read(_INT32), bits)[:, :inputs],
            scales=lambda: scales.read(FLOAT_TYPES),
            zero_points=lambda: (
                _unpacked(zeros.read(_INT32).T, bits).T[:outputs] if zeros else None
            ),
            groups=parts.pop("weight_g_idx", None),
        )

    def _bytes(self, parts: Parts) -> Tensor:
        values, zeros = parts.pop("weight"), parts.pop("weight_zero_point", None)
        outputs, inputs = values.shape
        scales = parts.pop("weight_scale")
        _require(not zeros or zeros.shape == scales.shape)
        return _integers(
            values.path,
            (outputs, inputs),
            8,
            _count_groups(scales, outputs),
            codes=lambda: _unsigned(values.read(("I8",))),
            scales=lambda: scales.read(FLOAT_TYPES),
            zero_points=lambda: _unsigned(zeros.read(("I8",))) if zeros else None,
            groups=parts.pop("weight_g_idx", None),
        )


_SCHEMES: dict[str, type[Scheme]] = {
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "fp8": _Fp8,
    "gptq": _Gptq,
    "mxfp4": _Mxfp4,
}


def read_scheme(config: Config, origin: str) -> Scheme | None:
    """None for a checkpoint of plain floats. `origin` names the model in messages."""
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    keys = next(filter(None, (each.get("quantization_config") for each in sections)), None)
    if keys is None:
        return None
    method = str(keys.get("quant_method") if isinstance(keys, dict) else keys)
    with explained_config_errors(origin):
        if method not in _SCHEMES:
            raise ConfigError(
                f"has a quantization_config of the method {quoted(method)}. These are read: "
                f"{', '.join(_SCHEMES)}. Give one of those, a GGUF file or the unquantised "
                "checkpoint."
            )
        try:
            return _SCHEMES[method].model_validate(keys)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, ["quantization_config", *problem["loc"]]))
            raise Unsupported(key, problem["input"]) from error


def _integers(
    path: Path,
    shape: tuple[int, int],
    bits: int,
    num_groups: int,
    *,
    codes: Callable[[], Codes],
    scales: Callable[[], NDArray[Any]],
    zero_points: Callable[[], Codes | None],
    groups: StoredTensor | None = None,
) -> Tensor:
    """Codes of [outputs, inputs], in which each group of a row has a scale and a zero point.

    `groups` has each column's group. Act-order scatters those, and we gather them into blocks.
    """
    (outputs, inputs), zeros = shape, zero_points()
    _require(bits in (2, 3, 4, 8) and 0 < num_groups <= inputs)
    of_column = (
        groups.read(_INT32) if groups else np.arange(num_groups).repeat(inputs // num_groups)
    )
    _require(of_column.shape == (inputs,) and 0 <= of_column.min() <= of_column.max() < num_groups)
    order = np.argsort(of_column, kind="stable")
    block_size = math.gcd(_MAX_BLOCK, *np.bincount(of_column).tolist())
    of_block = of_column[order][::block_size]
    own = BlockFormat(
        bits,
        block_size,
        has_zero_points=zeros is not None and bool((zeros != 2 ** (bits - 1)).any()),
        column_order=tuple(order.tolist()) if (np.diff(of_column) < 0).any() else None,
    )
    # Groups that are too small for the kernel are given as floats.
    form = replace(own, bits=max(bits, 4)) if block_size >= _MIN_BLOCK else None

    def by_block(by_group: NDArray[Any]) -> Floats:
        table = by_group.astype(np.float32).reshape(-1, num_groups)[:, of_block]
        return np.broadcast_to(table, (outputs, len(of_block)))

    def chunks(rows: int) -> Iterator[Rows]:
        zeros = zero_points()
        zeros = np.full(num_groups, own.middle, np.uint8) if zeros is None else zeros
        ordered = codes()[:, own.column_order] if own.column_order else codes()
        whole = Blocks(own, ordered, by_block(scales()), by_block(zeros))
        return (in_format(some, form) for some in in_chunks(whole, rows))

    return Computed(path, shape, form, chunks)


def _scaled_floats(parts: Parts, name: str, tile: tuple[int, int] | None) -> Tensor:
    """FP8, with a scale for each tile, each row or the whole matrix. It may be experts' stack."""
    values = parts.pop(name)
    scales = parts.pop(f"{name}_scale_inv", None) or parts.pop(f"{name}_scale")
    *experts, outputs, inputs = values.shape
    grid = (*scales.shape[len(experts) :], 1, 1)[:2]
    _require(len(experts) < 2 and math.prod(scales.shape) == math.prod([*experts, *grid]))
    if tile is None or grid != (-(-outputs // tile[0]), -(-inputs // tile[1])):
        _require(outputs % grid[0] == inputs % grid[1] == 0)
        tile = (outputs // grid[0], inputs // grid[1])

    def chunks(rows: int) -> Iterator[Floats]:
        of_row, of_column = np.arange(outputs) // tile[0], np.arange(inputs) // tile[1]
        table = scales.read(FLOAT_TYPES).astype(np.float32).reshape(*experts, *grid)
        for some in _slices(values.shape[0], rows):
            by_row = table[some][:, of_row] if experts else table[of_row[some]]
            yield values.read(_FP8, some).astype(np.float32) * by_row[..., of_column]

    return Computed(values.path, values.shape, None, chunks)


def _count_groups(scales: StoredTensor, outputs: int) -> int:
    """In a row. One row of scales may serve all."""
    rows, num_groups = (*scales.shape, 1, 1)[:2]
    _require(len(scales.shape) <= 2 and rows in (1, outputs))
    return num_groups


def _unsigned(values: NDArray[np.int8]) -> Codes:
    return values.view(np.uint8) ^ np.uint8(128)


def _unpacked(words: NDArray[Any], bits: int) -> Codes:
    """The fields along the last axis, from the lowest bit up."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift for shift in range(0, 8, bits)], -1) & (2**bits - 1)
    else:
        spread = np.unpackbits(data, bitorder="little").reshape(-1, bits)
        fields = np.packbits(spread, axis=1, bitorder="little")
    return np.asarray(fields, np.uint8).reshape(*data.shape[:-1], -1)


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def _require(is_consistent: object) -> None:
    if not is_consistent:
        raise ValueError("the shapes do not fit one another")
