"""Records what each quantiser's own code stores for a matrix, and what it reads back.

Run it from the checkout's root, in an environment that has torch, transformers, compressed-tensors,
nvidia-modelopt, autoawq and auto-gptq. The last two need none of their own requirements.

    python -m scripts.references.record_quantized [NAME ...]
"""

import importlib
import json
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

FOLDER = Path(__file__).parents[2] / "tests/data/quantized"
OUTPUTS, INPUTS, GROUP = 32, 128, 32

#: The `quantization_config`, the stored tensors, and the matrix that they stand for.
Recording = tuple[dict[str, Any], dict[str, torch.Tensor], torch.Tensor]


def one_module(name: str) -> Any:
    """Without its packages' `__init__`, which no longer import beside Transformers 5."""
    top, *inner = name.split(".")
    if top not in sys.modules:
        root = Path(str(find_spec(top).origin)).parent
        for depth in range(len(inner)):
            package = sys.modules.setdefault(".".join([top, *inner[:depth]]), ModuleType(top))
            package.__path__ = [str(root.joinpath(*inner[:depth]))]
    return importlib.import_module(name)


def new_linear() -> torch.nn.Linear:
    torch.manual_seed(0)
    return torch.nn.Linear(INPUTS, OUTPUTS, bias=False)


def fit_groups(weight: torch.Tensor, groups: torch.Tensor, bits: int) -> tuple[Any, Any]:
    """Scales and zero points, [outputs, groups], that leave a level to spare at each end."""
    members = weight.detach()[:, groups.argsort()].reshape(OUTPUTS, -1, GROUP)
    scales = ((members.amax(2) - members.amin(2)) / (2**bits - 2)).half().float()
    return scales, (-members.amin(2) / scales).ceil()


def awq() -> Recording:
    linear, gemm = new_linear(), one_module("awq.modules.linear.gemm")
    scales, zeros = fit_groups(linear.weight, torch.arange(INPUTS) // GROUP, 4)
    packed = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
    values = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
    return config, packed.state_dict(), values.T


def gptq(bits: int, act_order: bool) -> Recording:
    linear, module = new_linear(), one_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    groups = (torch.randperm(INPUTS) if act_order else torch.arange(INPUTS)).int() // GROUP
    packed = module.QuantLinear(bits, GROUP, INPUTS, OUTPUTS, False, weight_dtype=torch.float32)
    packed.pack(linear, *fit_groups(linear.weight, groups, bits), groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": act_order}
    stored = packed.state_dict() | {"scales": packed.scales.half()}
    return config, stored, packed(torch.eye(INPUTS)).T


def compressed(with_activations: bool = False, **weights: Any) -> Recording:
    model = torch.nn.Sequential(linear := new_linear())
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    if with_activations:
        groups["all"]["input_activations"] = {"num_bits": 8, "strategy": "token", "dynamic": True}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    rows, columns = (*linear.weight_scale.shape, 1)[:2]
    tiles = linear.weight.detach().reshape(rows, OUTPUTS // rows, columns, -1)
    bounds = tiles.amin((1, 3)), tiles.amax((1, 3))
    factor = getattr(linear, "weight_global_scale", None)
    if factor is not None:
        factor.data = generate_gparam(bounds[0].min(), bounds[1].max())
    fitted = calculate_qparams(*bounds, linear.quantization_scheme.weights, factor)
    for name, values in zip(("weight_scale", "weight_zero_point"), fitted, strict=True):
        if (parameter := getattr(linear, name, None)) is not None:
            parameter.data = values.reshape(parameter.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: each.clone() for name, each in linear.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    if factor is not None:  # The compressor would round the weights to bfloat16.
        levels = unpack_fp4_from_uint8(stored["weight_packed"], OUTPUTS, INPUTS, torch.float32)
        scales, scheme = stored["weight_scale"].float(), linear.quantization_scheme.weights
        return config, stored, dequantize(levels, scales, args=scheme, global_scale=factor)
    compressor.decompress_model(model)
    return config, stored, linear.weight


def fp8() -> Recording:
    config = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**config))
    stored = Fp8Quantize(quantizer).convert({"a.weight": [new_linear().weight.detach()]})
    stored = {name.removeprefix("a."): each for name, each in stored.items()}
    scales = torch.kron(stored["weight_scale_inv"], torch.ones(config["weight_block_size"]))
    return config, stored, stored["weight"].float() * scales


def modelopt(recipe: str) -> Recording:
    """The config is that of hf_quant_config.json."""
    quantization = importlib.import_module("modelopt.torch.quantization")
    export = importlib.import_module("modelopt.torch.export.unified_export_hf")
    model = torch.nn.Sequential(new_linear())
    quantization.quantize(
        model, getattr(quantization, recipe), lambda each: each(torch.eye(INPUTS))
    )
    [linear], config = model, export.get_quant_config(model)["quantization"]
    if "NVFP4" in recipe:  # Its own rounding of such a layer needs a GPU.
        own = quantization.qtensor.NVFP4QTensor
        packed, scale, factor = own.quantize(linear.weight.detach().clone(), 16)
        values = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    else:
        values = linear.weight_quantizer(linear.weight)
    export._export_quantized_weight(linear, torch.float32)
    stored = {name: each for name, each in linear.state_dict().items() if "quantizer" not in name}
    return config, stored, values


def main() -> None:
    grouped = {"strategy": "group", "group_size": GROUP}
    fp4 = {"num_bits": 4, "type": "float", "scale_dtype": torch.float8_e4m3fn}
    recordings = {
        "awq": awq,
        "fp8": fp8,
        "gptq-4": partial(gptq, 4, act_order=False),
        **{f"gptq-{bits}-act-order": partial(gptq, bits, act_order=True) for bits in (2, 3, 4, 8)},
        "w4a16": partial(compressed, num_bits=4, **grouped),
        "w4a16-asymmetric": partial(compressed, num_bits=4, symmetric=False, **grouped),
        "w8a16": partial(compressed, num_bits=8, strategy="channel"),
        "w8a8": partial(compressed, num_bits=8, strategy="channel", with_activations=True),
        "fp8-channel": partial(compressed, num_bits=8, type="float", strategy="channel"),
        "fp8-tensor": partial(compressed, num_bits=8, type="float", strategy="tensor"),
        "nvfp4": partial(compressed, strategy="tensor_group", group_size=16, **fp4),
        "fp8-modelopt": partial(modelopt, "FP8_DEFAULT_CFG"),
        "fp8-channel-modelopt": partial(modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        "nvfp4-modelopt": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    }
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or recordings:
        config, stored, values = recordings[name]()
        tensors = {f"linear.{part}": each.contiguous() for part, each in stored.items()}
        # A product with a few vectors checks every weight, and takes little room.
        probes = torch.randn(INPUTS, 2)
        tensors |= {"probes": probes, "products": values.detach().float() @ probes}
        save_file(tensors, FOLDER / f"{name}.safetensors", {"config": json.dumps(config)})


if __name__ == "__main__":
    main()
