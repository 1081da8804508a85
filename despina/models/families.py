"""The model families, as data. A new one that is built from these parts is one more entry."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Layout:
    """What Transformers calls each module. The defaults are Llama's; None means there is none."""

    #: A checkpoint saved without its head leaves this off the front of every name.
    prefix: str = "model."
    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    #: Stored tensors that are not weights, by how their names end.
    buffers: tuple[str, ...] = (".rotary_emb.inv_freq",)
    #: Tensors of another graph, such as a vision encoder's, by how their names begin.
    foreign: tuple[str, ...] = ()
    #: Linear weights are [outputs, inputs] unless this is set.
    transposed: bool = False

    #: The names below follow this one and the layer's number.
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qk_norm: tuple[str, str] | None = None
    attention_output: str = "self_attn.o_proj"
    norm_after_attention: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    norm_after_mlp: str | None = None


@dataclass(frozen=True)
class Family:
    layout: Layout = field(default_factory=Layout)
    #: rms_plus_one stores each weight less one.
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    gated_mlp: bool = True
    scales_embeddings: bool = False
    #: Whether rows from another source, such as an image's, may stand in for tokens' embeddings.
    takes_prompt_embeds: bool = False
    #: Which layers use `sliding_window` when the config has no `layer_types`.
    windowed_layers: Literal["all", "from_max_window_layers", "all_but_every_nth"] = "all"
    #: The options that `Config` reads for this family beyond the common ones, and Transformers'
    #: defaults wherever they differ from those in `Config`.
    options: Mapping[str, Any] = field(default_factory=dict)
    #: The config's own name for an option, where it differs from Llama's.
    spellings: Mapping[str, str] = field(default_factory=dict)


_QK_NORM = ("self_attn.q_norm", "self_attn.k_norm")
_QWEN_OPTIONS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_QWEN2 = Family(windowed_layers="from_max_window_layers", options=_QWEN_OPTIONS)

#: By `model_type`.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(
        options={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        layout=Layout(qk_norm=_QK_NORM),
        options=_QWEN_OPTIONS | {"head_dim": 128},
    ),
    "phi3": Family(
        Layout(qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",)),
        options={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 1.0,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
    ),
    "gemma3_text": Family(
        Layout(
            qk_norm=_QK_NORM,
            norm_after_attention="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            norm_after_mlp="post_feedforward_layernorm",
        ),
        norm="rms_plus_one",
        scales_embeddings=True,
        windowed_layers="all_but_every_nth",
        options={
            "head_dim": 256,
            "hidden_act": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "num_key_value_heads": 4,
            "query_pre_attn_scalar": 256,
            "rope_local_base_freq": 10_000,
            "rope_theta": 1_000_000,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "tie_word_embeddings": True,
        },
        spellings={"hidden_act": "hidden_activation"},
    ),
    "gpt2": Family(
        Layout(
            prefix="transformer.",
            embedding="transformer.wte",
            position_embedding="transformer.wpe",
            final_norm="transformer.ln_f",
            buffers=(".attn.bias", ".attn.masked_bias"),
            transposed=True,
            layers="transformer.h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_output="attn.c_proj",
            mlp_norm="ln_2",
            mlp_input=("mlp.c_fc",),
            mlp_output="mlp.c_proj",
        ),
        norm="layer",
        gated_mlp=False,
        options={
            "hidden_act": "gelu_new",
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
        },
        spellings={
            "hidden_act": "activation_function",
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
            "rms_norm_eps": "layer_norm_epsilon",
        },
    ),
}
