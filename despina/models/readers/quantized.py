"""Safetensors checkpoints that come quantised: MXFP4, FP8, AWQ, GPTQ and compressed-tensors.

Each stores a matrix as a few tensors. A scheme puts those together again under the matrix's name.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from despina.errors import quoted
from despina.models.config import Config, ConfigError, Unsupported, explained_config_errors
from despina.models.quantization.blocks import Codes
from despina.models.readers.codes import (
    FP8,
    INT32,
    bit_fields,
    fp8_matrix,
    integer_matrix,
    mxfp4_experts,
    require,
)
from despina.models.readers.safetensors import FLOAT_TYPES, StoredTensor
from despina.models.readers.tensors import Tensor
from despina.sources.files import damaged
from despina.spellings import any_case

#: A module's tensors, by the last part of their names. What a scheme uses, it takes out.
Parts = dict[str, StoredTensor]

#: Where each of the eight values in one of AWQ's words is.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
#: For servers that round activations or the KV cache with fixed scales. Ours are found as it runs.
_RUNTIME_SCALES = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_scale|input_zero_point|input_scale_ub)$"
)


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
            name: mxfp4_experts(parts.pop(f"{name}_blocks"), parts.pop(f"{name}_scales"))
            for name in names
        }


class _Fp8(Scheme):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        names = [name for name, part in parts.items() if part.dtype in FP8]
        return {name: _fp8(parts, name, self.weight_block_size) for name in names}


class _Awq(Scheme):
    bits: Literal[4] = 4
    group_size: int | None = None
    version: Annotated[Literal["gemm"], any_case()] = "gemm"
    format: Annotated[Literal["gemm"], any_case()] = "gemm"
    zero_point: Literal[True] = True

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "qweight" not in parts:
            return {}
        words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
        (inputs, width), (num_groups, outputs) = words.shape, scales.shape
        require(zeros.shape == (num_groups, width) and outputs == 8 * width)

        def by_output(tensor: StoredTensor) -> Codes:
            values = bit_fields(tensor.read(INT32), 4).reshape(-1, width, 8)
            return values[..., _AWQ_PLACES].reshape(-1, outputs).T

        matrix = integer_matrix(
            words.path,
            (outputs, inputs),
            self.bits,
            num_groups,
            codes=lambda: by_output(words),
            scales=lambda: scales.read(FLOAT_TYPES).T,
            zero_points=lambda: by_output(zeros),
            group_size=self.group_size,
        )
        return {"weight": matrix}


class _Gptq(Scheme):
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], any_case()] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    group_size: int | None = None
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "qweight" not in parts:
            return {}
        words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
        # Modules may differ in their bits, so the shapes decide and not the config.
        (length, outputs), (num_groups, zeros_width) = words.shape, zeros.shape
        bits = 32 * zeros_width // outputs
        require(scales.shape == (num_groups, outputs) and 32 * zeros_width == bits * outputs)

        def zero_points() -> Codes:
            stored = bit_fields(zeros.read(INT32), bits).T
            # The first format stores each less one.
            return (stored + np.uint8(self.checkpoint_format == "gptq")) & np.uint8(2**bits - 1)

        matrix = integer_matrix(
            words.path,
            (outputs, 32 * length // bits),
            bits,
            num_groups,
            codes=lambda: bit_fields(words.read(INT32).T, bits),
            scales=lambda: scales.read(FLOAT_TYPES).T,
            zero_points=zero_points,
            group_size=self.group_size,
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
    group_size: int | None = None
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
        if parts["weight"].dtype in FP8:
            return {"weight": _fp8(parts, "weight", self._first("block_structure"))}
        return {"weight": self._bytes(parts)}

    def _first(self, key: str) -> Any:
        """Of the values that the groups give their weights."""
        values = (getattr(each.weights, key, None) for each in self.config_groups.values())
        return next(filter(None, values), None)

    def _packed(self, parts: Parts) -> Tensor:
        words, zeros = parts.pop("weight_packed"), parts.pop("weight_zero_point", None)
        outputs, inputs = map(int, parts.pop("weight_shape").read(("I64", "I32")).ravel())
        [bits] = (each for each in (4, 8) if words.shape == (outputs, -(-inputs * each // 32)))
        scales = parts.pop("weight_scale")
        num_groups = _count_groups(scales, outputs)
        require(not zeros or zeros.shape == (-(-outputs * bits // 32), num_groups))
        return integer_matrix(
            words.path,
            (outputs, inputs),
            bits,
            num_groups,
            codes=lambda: bit_fields(words.read(INT32), bits)[:, :inputs],
            scales=lambda: scales.read(FLOAT_TYPES),
            zero_points=lambda: (
                bit_fields(zeros.read(INT32).T, bits).T[:outputs] if zeros else None
            ),
            group_size=self._first("group_size"),
            groups=parts.pop("weight_g_idx", None),
        )

    def _bytes(self, parts: Parts) -> Tensor:
        values, zeros = parts.pop("weight"), parts.pop("weight_zero_point", None)
        outputs, inputs = values.shape
        scales = parts.pop("weight_scale")
        require(not zeros or zeros.shape == scales.shape)
        return integer_matrix(
            values.path,
            (outputs, inputs),
            8,
            _count_groups(scales, outputs),
            codes=lambda: _unsigned(values.read(("I8",))),
            scales=lambda: scales.read(FLOAT_TYPES),
            zero_points=lambda: _unsigned(zeros.read(("I8",))) if zeros else None,
            group_size=self._first("group_size"),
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


def _fp8(parts: Parts, name: str, tile: tuple[int, int] | None) -> Tensor:
    scales = parts.pop(f"{name}_scale_inv", None) or parts.pop(f"{name}_scale")
    return fp8_matrix(parts.pop(name), scales, tile)


def _count_groups(scales: StoredTensor, outputs: int) -> int:
    """In a row. One row of scales may serve all."""
    rows, num_groups = (*scales.shape, 1, 1)[:2]
    require(len(scales.shape) <= 2 and rows in (1, outputs))
    return num_groups


def _unsigned(values: NDArray[np.int8]) -> Codes:
    return values.view(np.uint8) ^ np.uint8(128)
