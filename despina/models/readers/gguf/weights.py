"""A GGUF file's tensors, with llama.cpp's changes undone and under the checkpoint's names."""

import math
import re
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from despina.models.config import Config
from despina.models.readers.gguf.architecture import Architecture
from despina.models.readers.gguf.config import ROPE_FACTORS
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.tensors import (
    Order,
    Tensor,
    picked_rows,
    reshaped,
    transposed,
    with_columns_for,
)
from despina.protocol.step import Floats

#: The tensors of one layer, or those outside the layers, by their GGUF names.
Layer = dict[str, Tensor]

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_SUFFIXES = (".weight", ".bias")


def read_tensors(file: GgufFile, architecture: Architecture, config: Config) -> dict[str, Tensor]:
    """Reads no values. `config` is the file's own, before any overrides."""
    layers: dict[int | None, Layer] = {}
    for name, tensor in file.tensors.items():
        if found := _IN_LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), {})[found[2]] = tensor
        elif name not in ROPE_FACTORS:
            layers.setdefault(None, {})[name] = tensor
    drafters = range(config["num_hidden_layers"], file.keys[f"{architecture.name}.block_count"])
    steps = [_parted_experts, _flat_shared_gate, *(_STEPS[name] for name in architecture.undo)]
    tensors: dict[str, Tensor] = {}
    for index, layer in layers.items():
        if index is not None and index in drafters:
            continue
        if "attn_output.weight" in layer and not architecture.keeps_qkv_fused:
            _fused_attention(layer, config, index)
        for step in steps:
            step(layer, config)
        scope = "" if index is None else f"{architecture.layers}.{index}."
        tensors |= {scope + _renamed(name, architecture): each for name, each in layer.items()}
    return tensors


def _renamed(name: str, architecture: Architecture) -> str:
    """A name that is not known stays, and is refused when the graph finds no use for it."""
    names, (stem, dot, suffix) = architecture.names, name.rpartition(".")
    return names.get(name) or names.get(stem, stem) + dot + suffix


def _fused_attention(layer: Layer, config: Config, index: int | None) -> None:
    """The converter's --fuse-qkv."""
    heads = config | config.get("per_layer_config", {}).get(str(index), {})
    kv_width = heads["num_key_value_heads"] * heads["head_dim"]
    for suffix in _SUFFIXES:
        if fused := layer.get(f"attn_qkv{suffix}"):
            widths = {
                "attn_q": fused.shape[0] - 2 * kv_width,
                "attn_k": kv_width,
                "attn_v": kv_width,
            }
            _split(layer, "attn_qkv", widths, suffix)


def _parted_experts(layer: Layer, config: Config) -> None:
    _join(layer, ["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps")


def _flat_shared_gate(layer: Layer, config: Config) -> None:
    """llama-quantize drops a first axis of length one."""
    if gate := layer.get("ffn_gate_inp_shexp.weight"):
        layer["ffn_gate_inp_shexp.weight"] = reshaped(gate, (1, math.prod(gate.shape)))


def _parted_shared_mlp(layer: Layer, config: Config) -> None:
    for kind in ("", "_shexp"):
        _join(layer, [f"ffn_gate{kind}", f"ffn_up{kind}"], f"ffn_up{kind}")


def _parted_gates(layer: Layer, config: Config) -> None:
    """gpt-oss alternates its gates and ups."""
    if matrices := layer.get("ffn_gate_up_exps.weight"):
        order = _swapped_axes(2, matrices.shape[1] // 2, matrices.shape[1])
        layer["ffn_gate_up_exps.weight"] = picked_rows([matrices], order)
        biases = [transposed(layer.pop(f"ffn_{part}_exps.bias")) for part in ("gate", "up")]
        layer["ffn_gate_up_exps.bias"] = transposed(picked_rows(biases, order))


def _transposed_experts(layer: Layer, config: Config) -> None:
    layer |= {name: transposed(each) for name, each in layer.items() if len(each.shape) == 3}


def _transposed_matrices(layer: Layer, config: Config) -> None:
    layer |= {
        name: transposed(each) for name, each in layer.items() if name.startswith(("attn_", "ffn_"))
    }


def _rope_pairs(layer: Layer, config: Config) -> None:
    """llama.cpp rotates a head's neighbouring values, and Transformers its two halves."""
    for module, key in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
        for name in layer.keys() & {module + suffix for suffix in _SUFFIXES}:
            rows = np.arange(layer[name].shape[0]).reshape(config[key], -1, 2)
            layer[name] = picked_rows([layer[name]], rows.swapaxes(1, 2).ravel())


def _norm_offsets(layer: Layer, config: Config) -> None:
    """The one that these families add to a norm's weight has been added already."""
    for name, tensor in layer.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            layer[name] = reshaped(tensor, tensor.shape, lambda weight: weight - 1)


def _recurrent_shapes(layer: Layer, config: Config) -> None:
    for name, tensor in layer.items():
        flat = (math.prod(tensor.shape),)
        if name == "ssm_a":
            layer[name] = reshaped(tensor, flat, _decay_logs)
        elif name in ("ssm_d", "ssm_norm.weight"):
            layer[name] = reshaped(tensor, flat)
        elif name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            channels, taps = tensor.shape
            layer[name] = reshaped(tensor, (channels, 1, taps))


@np.errstate(invalid="ignore")  # A rate of the wrong sign becomes NaN, which is refused.
def _decay_logs(rates: Floats) -> Floats:
    """Of `-exp(A_log)`, which may have become zero."""
    return np.asarray(np.log(np.finfo(np.float32).tiny - rates), np.float32)


def _delta_inputs(layer: Layer, config: Config) -> None:
    """Newer files fuse the four projections in pairs."""
    heads, values = config["linear_num_value_heads"], _delta_widths(config)[1]
    if fused := layer.get("attn_qkv_gate.weight"):
        _split(layer, "attn_qkv_gate", {"attn_qkv": fused.shape[0] - values, "attn_gate": values})
    if "ssm_beta_alpha.weight" in layer:
        _split(layer, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})


def _tiled_value_heads(layer: Layer, config: Config) -> None:
    """llama.cpp has each key head's first value head, then each one's second, and so on."""
    if "ssm_a" not in layer:
        return
    heads, values = layer["ssm_a"].shape[0], layer["ssm_out.weight"].shape[-1]
    if heads == (key_heads := config["linear_num_key_heads"]):
        return
    of_heads, of_values = (_swapped_axes(heads // key_heads, key_heads, n) for n in (heads, values))
    for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"):
        layer[name] = picked_rows([layer[name]], of_heads)
    for name in ("attn_qkv.weight", "attn_gate.weight", "ssm_conv1d.weight"):
        tensor = layer[name]
        start = tensor.shape[0] - values  # Queries and keys come first.
        order = np.concatenate([np.arange(start), start + of_values])
        layer[name] = picked_rows([tensor], order)
    layer["ssm_out.weight"] = with_columns_for(layer["ssm_out.weight"], np.argsort(of_values))


def _inputs_by_key_head(layer: Layer, config: Config) -> None:
    """Qwen3-Next has each key head's queries, keys, values and gates together. Older files too."""
    if "ssm_a" in layer and "attn_qkv.weight" in layer:
        parts = [layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight")]
        keys, values = _delta_widths(config)
        rows = np.split(np.arange(sum(part.shape[0] for part in parts)), [keys, 2 * keys, -values])
        by_head = np.hstack([each.reshape(config["linear_num_key_heads"], -1) for each in rows])
        layer["ssm_in.weight"] = picked_rows(parts, by_head.ravel())


def _delta_widths(config: Config) -> tuple[int, int]:
    """Of the keys, and of the values."""
    return (
        config["linear_num_key_heads"] * config["linear_key_head_dim"],
        config["linear_num_value_heads"] * config["linear_value_head_dim"],
    )


def _swapped_axes(outer: int, inner: int, length: int) -> Order:
    """Reads `length` rows, laid out as [outer, inner, rest], as [inner, outer, rest]."""
    return np.arange(length).reshape(outer, inner, -1).swapaxes(0, 1).ravel()


def _split(layer: Layer, module: str, widths: dict[str, int], suffix: str = ".weight") -> None:
    fused = layer.pop(module + suffix)
    rows = np.split(np.arange(fused.shape[0]), list(accumulate(widths.values()))[:-1])
    layer |= {
        name + suffix: picked_rows([fused], own) for name, own in zip(widths, rows, strict=True)
    }


def _join(layer: Layer, modules: list[str], fused: str) -> None:
    if all(f"{module}.weight" in layer for module in modules):
        layer[f"{fused}.weight"] = picked_rows([layer.pop(f"{each}.weight") for each in modules])


_STEPS: dict[str, Callable[[Layer, Config], None]] = {
    "delta_inputs": _delta_inputs,
    "inputs_by_key_head": _inputs_by_key_head,
    "norm_offsets": _norm_offsets,
    "parted_gates": _parted_gates,
    "parted_shared_mlp": _parted_shared_mlp,
    "recurrent_shapes": _recurrent_shapes,
    "rope_pairs": _rope_pairs,
    "tiled_value_heads": _tiled_value_heads,
    "transposed_experts": _transposed_experts,
    "transposed_matrices": _transposed_matrices,
}
