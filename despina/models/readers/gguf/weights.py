"""A GGUF file's tensors, with llama.cpp's changes undone and under the checkpoint's names."""

import math
import re

import numpy as np

from despina.models.family import Family
from despina.models.readers.gguf.config import ROPE_FACTORS
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import GgufForm, Json, Layer
from despina.models.readers.gguf.pooling import DENSE
from despina.models.readers.gguf.rotations import keeps_head_order, with_rotations
from despina.models.readers.tensors import Tensor, reshaped
from despina.protocol.step import Floats

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
#: llama-quantize drops a first axis of length one.
_MAY_BE_ONE_ROW = ("ffn_gate_inp_shexp.weight", "token_types.weight", "cls.output.weight")
#: Each tensor's usual name in the checkpoint. One with no suffix here keeps its .weight or .bias.
_NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "cls.output": "score",
    **{name: f"{folder}.linear" for name, folder in DENSE.items()},
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_up_exps.weight": "mlp.experts.up_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


def read_tensors(file: GgufFile, family: type[Family], config: Json) -> dict[str, Tensor]:
    """Reads no values. `config` is the file's own, before any overrides."""
    layers: dict[int | None, Layer] = {}
    stored = with_rotations(file)
    for name, tensor in stored.items():
        if found := _IN_LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), Layer())[found[2]] = tensor
        elif name not in ROPE_FACTORS:
            layers.setdefault(None, Layer())[name] = tensor
    form, tensors = family.gguf, dict[str, Tensor]()
    for index, layer in layers.items():
        scope = "" if index is None else f"{form.modules.get('layers', 'layers')}.{index}."
        if index is not None and config["num_hidden_layers"] <= index < file.keys["block_count"]:
            if not family.has_mtp:
                continue
            scope = f"mtp.layers.{index - config['num_hidden_layers']}."
        layer.config = config | config.get("per_layer_config", {}).get(str(index), {})
        if "attn_output.weight" in layer and not form.keeps_qkv_fused:
            _fused_attention(layer)
        layer.join(["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps")
        for step in (*form.undo, _changed_shapes):
            step(layer)
        if keeps_head_order(file, name := f"blk.{index}.ssm_out.weight"):
            layer["ssm_out.weight"] = stored[name]
        tensors |= {scope + _renamed(name, form): each for name, each in layer.items()}
    # The converter turns every matrix to [outputs, inputs].
    return {name: family.naming.turned(name, tensor) for name, tensor in tensors.items()}


def _renamed(name: str, form: GgufForm) -> str:
    """A name that is not known stays, and is refused when the graph finds no use for it."""
    names, (stem, dot, suffix) = _NAMES | form.names, name.rpartition(".")
    name = names.get(name) or names.get(stem, stem) + dot + suffix
    return ".".join(form.modules.get(part, part) for part in name.split("."))


def _fused_attention(layer: Layer) -> None:
    """The converter's --fuse-qkv."""
    width = layer.config["num_key_value_heads"] * layer.config["head_dim"]
    for suffix in (".weight", ".bias"):
        if fused := layer.get(f"attn_qkv{suffix}"):
            widths = {"attn_q": fused.shape[0] - 2 * width, "attn_k": width, "attn_v": width}
            layer.split("attn_qkv", widths, suffix)


def _changed_shapes(layer: Layer) -> None:
    for name, tensor in layer.items():
        flat = (math.prod(tensor.shape),)
        if name == "ssm_a":
            layer[name] = reshaped(tensor, flat, _decay_logs)
        elif name in ("ssm_d", "ssm_norm.weight"):
            layer[name] = reshaped(tensor, flat)
        elif name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            channels, taps = tensor.shape
            layer[name] = reshaped(tensor, (channels, 1, taps))
        elif name in _MAY_BE_ONE_ROW and len(tensor.shape) == 1:
            layer[name] = reshaped(tensor, (1, *flat))


@np.errstate(invalid="ignore")  # A rate of the wrong sign becomes NaN, which is refused.
def _decay_logs(rates: Floats) -> Floats:
    """Of `-exp(A_log)`, which may have become zero."""
    return np.asarray(np.log(np.finfo(np.float32).tiny - rates), np.float32)
