"""Gemma 3: norms on both sides of each block, and a window in five layers of six."""

from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from despina.models.config import Positive
from despina.models.decoder import Decoder
from despina.models.family import (
    FULL,
    MAX_LAYERS,
    SLIDING,
    AttentionType,
    WithAttentionBias,
    WithLayerTypes,
    WithWindow,
)
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Scale, Sequential
from despina.models.layers.mlp import Activation
from despina.models.layers.norm import RmsNorm
from despina.models.readers.gguf.form import GgufForm, Header, Json, norm_offsets

#: A system message opens the first user's turn.
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% set told = messages | selectattr('role', 'eq', 'system') | list %}"
    "{% for message in messages if message.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}"
    "{% for each in (told if loop.first else []) %}{{ each.content + '\\n\\n' }}{% endfor %}"
    "{{ message.content | trim }}<end_of_turn>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def _mend_ollamas_keys(keys: Json) -> None:
    if "rope.global.freq_base" in keys:  # That converter gave every model a cap of 30.
        keys.pop("final_logit_softcapping", None)
    if "rope.local.freq_base" in keys or "attention.layer_norm_rms_epsilon" not in keys:
        keys.setdefault("tokenizer.chat_template", _CHAT_TEMPLATE)
        # All sizes from 4B up stretch their rope, and it does not say so.
        is_stretched = keys["block_count"] in (34, 48, 62) or keys["context_length"] >= 131072
        if is_stretched and "rope.scaling.type" not in keys:
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


def _query_scalar(header: Header) -> Json:
    config = header.config
    is_27b = config["num_hidden_layers"] == 62
    width = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": width if is_27b else config["head_dim"]}


class Gemma(WithAttentionBias, WithWindow, WithLayerTypes):
    """What Gemma 3 and 4 share. Published configs leave out many keys that are at the default."""

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_act: Activation = Field("gelu_pytorch_tanh", alias="hidden_activation")
    tie_word_embeddings: bool = True
    max_position_embeddings: int = Field(131072, ge=2)
    layer_types: list[AttentionType] | None = None

    def decoder(self) -> Decoder:
        return replace(super().decoder(), after_embedding=Scale(self.hidden_size**0.5))

    def layer(self, index: int) -> Module:
        norm = self.norm
        return Sequential(
            Residual(norm("input_layernorm"), self.mixer(index), norm("post_attention_layernorm")),
            Residual(self.feed_forward(index), norm("post_feedforward_layernorm")),
        )

    def feed_forward(self, index: int) -> Module:
        return Sequential(self.norm("pre_feedforward_layernorm"), self.mlp(index))


class Gemma3(Gemma):
    model_type = "gemma3_text"
    wrappers = ("gemma3",)
    gguf = GgufForm(
        ("gemma3",),
        defaults={"rope.freq_base": 1e6, "tokenizer.ggml.add_space_prefix": False},
        mend=_mend_ollamas_keys,
        derive=_query_scalar,
        names={"ffn_norm": "pre_feedforward_layernorm"},
        undo=(norm_offsets,),
        window_period=6,
        windows_rotate_apart=True,
        window_theta=10_000.0,
    )

    vocab_size: PositiveInt = 262208
    num_hidden_layers: int = Field(26, gt=0, le=MAX_LAYERS)
    query_pre_attn_scalar: Positive = 256
    rope_theta: Positive = 1_000_000
    rope_local_base_freq: Positive = 10_000
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            scale=self.query_pre_attn_scalar**-0.5,
            head_norms=(self.norm("q_norm"), self.norm("k_norm")),
            sees_ahead=True,
        )

    def norm(self, name: str | None) -> RmsNorm:
        return RmsNorm(name, self.rms_norm_eps, offset=1)

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        thetas = {FULL: self.rope_theta, SLIDING: self.rope_local_base_freq}
        return self.rope_keys_by_layer_type(index, thetas)
