"""Safetensors checkpoints that come quantised: MXFP4, NVFP4, FP8, AWQ, GPTQ and others.

Each stores a matrix as a few tensors. A scheme puts those together again under the matrix's name.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from despina.errors import SetupError, quoted
from despina.models.config import ConfigError, explained_config_errors
from despina.models.quantization.blocks import Codes
from despina.models.readers.codes import (
    FP8,
    INT32,
    INTEGER_BITS,
    bit_fields,
    fp8_matrix,
    integer_matrix,
    mxfp4_experts,
    nvfp4_matrix,
    require,
)
from despina.models.readers.safetensors import FLOAT_TYPES, StoredTensor
from despina.models.readers.tensors import Tensor
from despina.sources.source import Source
from despina.spellings import any_case

#: A module's tensors, by the last part of their names. What a scheme uses, it takes out.
Parts = dict[str, StoredTensor]

#: Where each of the eight values in one of AWQ's words is.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_SAMPLED_INPUTS = 512
#: For servers that round activations or the KV cache with fixed scales. Ours are found as it runs.
_RUNTIME_SCALES = re.compile(
    r"\.((input|input_global|output|\w*activation|q|k|v|kv|prob)_scale|input_zero_point|"
    r"input_scale_ub|k_proj\.k_bias|v_proj\.v_bias)$"
)


class Scheme(BaseModel):
    """A config's `quantization_config`."""

    quant_method: str

    @property
    def name(self) -> str:
        return self.quant_method

    @property
    def bits_in_file(self) -> float:
        """Of a weight, roughly. Where modules differ, of the narrowest."""
        return 4.25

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
                problem = f"lack {error}" if isinstance(error, KeyError) else "do not match"
                raise SetupError(
                    f"In {path}, the blocks and scales of {module.rstrip('.')} {problem}, so they "
                    f"are not {self.name} as Despina reads it. Give the unquantised checkpoint or "
                    "a GGUF file."
                ) from error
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

    @property
    def bits_in_file(self) -> float:
        return 8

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
    bits: Literal[2, 3, 4, 8] = 4
    sym: bool = True
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False

    @property
    def bits_in_file(self) -> float:
        return self.bits + 0.25

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "qweight" not in parts:
            return {}
        words, zeros, scales = (parts.pop(name) for name in ("qweight", "qzeros", "scales"))
        # Modules may differ in their bits, so the shapes decide and not the config.
        (length, outputs), (num_groups, zeros_width) = words.shape, zeros.shape
        bits = 32 * zeros_width // outputs
        require(scales.shape == (num_groups, outputs) and 32 * zeros_width == bits * outputs)
        require(bits in INTEGER_BITS)
        is_less_one = self._stores_less_one(words, zeros, bits)
        matrix = integer_matrix(
            words.path,
            (outputs, 32 * length // bits),
            bits,
            num_groups,
            codes=lambda: bit_fields(words.read(INT32).T, bits),
            scales=lambda: scales.read(FLOAT_TYPES).T,
            zero_points=lambda: _gptq_zero_points(zeros.read(INT32), bits, is_less_one).T,
            group_size=self.group_size,
            groups=parts.pop("g_idx", None),
        )
        tensors = {"weight": matrix}
        # The first quantiser gave every module a bias of zeros.
        if "bias" in parts and not parts["bias"].read(FLOAT_TYPES).astype(np.float32).any():
            del parts["bias"]
        return tensors

    def _stores_less_one(self, words: StoredTensor, zeros: StoredTensor, bits: int) -> bool:
        """The first format stores each zero point less one, and the second does not.

        Published configs name the wrong one, so the config decides only where the values cannot.
        """
        says_so, stored = self.checkpoint_format == "gptq", zeros.read(INT32)
        values, middle = bit_fields(stored, bits), 2 ** (bits - 1)
        if self.sym and values.min() == values.max() and values.min() in (middle - 1, middle):
            return bool(values.min() < middle)
        if bits > 4:  # A step is too small to be told from the weights' own mean.
            return says_so
        # Trained weights average to nearly nothing, and the wrong format moves all by one step.
        codes = bit_fields(words.read(INT32, slice(_SAMPLED_INPUTS * bits // 32)).T, bits)
        other = _gptq_zero_points(stored, bits, not says_so)
        return says_so != bool(abs(codes.mean() - other.mean()) < 1 / 4)


def _gptq_zero_points(words: NDArray[np.int32], bits: int, is_less_one: bool) -> Codes:
    if is_less_one and 32 % bits == 0:
        # The ones were taken from whole words, so a zero point of 0 borrowed from its neighbour.
        ones = np.uint32((2**32 - 1) // (2**bits - 1))
        return bit_fields(words.view(np.uint32) + ones, bits)
    return (bit_fields(words, bits) + np.uint8(is_less_one)) & np.uint8(2**bits - 1)


_ModelOptAlgorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class _ModelOptLayer(BaseModel):
    quant_algo: _ModelOptAlgorithm
    group_size: Literal[16] | None = None


class _ModelOpt(Scheme):
    """NVIDIA's Model Optimizer. With no algorithm, only the KV cache has scales."""

    quant_algo: Literal[_ModelOptAlgorithm, "MIXED_PRECISION"] | None
    group_size: Literal[16] | None = None
    quantized_layers: dict[str, _ModelOptLayer] = {}

    @property
    def name(self) -> str:
        return "nvfp4" if self.bits_in_file < 8 else "fp8" if self.quant_algo else "int8"

    @property
    def bits_in_file(self) -> float:
        if self.quant_algo is None:
            return 16
        algorithms = [each.quant_algo for each in self.quantized_layers.values()]
        return 4.5 if any("NVFP4" in each for each in (self.quant_algo, *algorithms)) else 8

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "weight_scale" not in parts:
            return {}
        if parts["weight"].dtype in FP8:
            return {"weight": _fp8(parts, "weight", None)}
        factor = _number(parts.pop("weight_scale_2"))
        return {"weight": nvfp4_matrix(parts.pop("weight"), parts.pop("weight_scale"), factor)}


_CompressedFormat = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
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

    @property
    def bits_in_file(self) -> float:
        weights = (each.weights for each in self.config_groups.values())
        return 4.25 if any(each and each.num_bits == 4 for each in weights) else 8

    def matrices(self, parts: Parts) -> dict[str, Tensor]:
        if "weight_scale" not in parts:
            return {}
        if "weight_global_scale" in parts:
            factor = 1 / _number(parts.pop("weight_global_scale"))
            pairs, scales = parts.pop("weight_packed"), parts.pop("weight_scale")
            return {"weight": nvfp4_matrix(pairs, scales, factor)}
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
    "modelopt": _ModelOpt,
    "mxfp4": _Mxfp4,
}


def read_scheme(source: Source) -> Scheme | None:
    """None for a checkpoint of plain floats. Only the small files are read."""
    config = source.read_json("config.json")
    sections = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    keys = next(filter(None, (each.get("quantization_config") for each in sections)), None)
    # NVIDIA's own file is the fuller. Beside it, config.json may be silent, or the original's.
    if nvidia := source.read_json("hf_quant_config.json"):
        keys = nvidia.get("quantization", nvidia)
    if keys is None:
        return None
    if isinstance(keys, dict) and "quant_algo" in keys:
        keys = keys | {"quant_method": "modelopt"}
    method = str(keys.get("quant_method") if isinstance(keys, dict) else keys)
    with explained_config_errors(source.origin):
        if method == "modelopt" and config.get("model_type") == "gpt_oss":
            raise ConfigError(
                "has experts in one stack, which are not read from NVIDIA's Model Optimizer. Give "
                "the original checkpoint or a GGUF file."
            )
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
            raise ConfigError(
                f"sets {quoted(key)} to {quoted(str(problem['input']))}, which Despina does not "
                "read. Give the unquantised checkpoint or a GGUF file."
            ) from error


def _number(tensor: StoredTensor) -> float:
    return float(tensor.read(FLOAT_TYPES).item())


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
