"""Alibaba's GTE, from version 1.5: BERT with rotary positions and a gated MLP."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from despina.models.config import Positive
from despina.models.encoders.bert import Bert
from despina.models.graph import Module
from despina.models.layers.containers import Residual, Sequential
from despina.models.layers.encoder_attention import EncoderAttention
from despina.models.layers.mlp import Mlp
from despina.models.readers.weights import Naming


class _Ntk(BaseModel, extra="forbid"):
    type: Literal["ntk"]
    rope_theta: Positive
    factor: Positive
    mixed_b: None = None


class Gte(Bert):
    model_type = "gte"
    naming = Naming("gte.", renamed=((r"^new\.", ""),))
    replaces_remote_code = True

    max_position_embeddings: PositiveInt = 8192
    type_vocab_size: NonNegativeInt = 1
    rope_theta: Positive = 160_000
    position_embedding_type: Literal["rope"] = "rope"  # type: ignore[assignment]

    # Alibaba's code has other choices for these.
    layer_norm_type: Literal["layer_norm"] = "layer_norm"
    logn_attention_scale: Literal[False] = False
    pack_qkv: Literal[True] = True

    def after_embedding(self) -> Module:
        return Sequential(self.token_types(), self.layer_norm("embeddings.LayerNorm"))

    def layer(self, index: int) -> Module:
        heads, rope = (self.num_attention_heads, self.head_size(index)), self.rope(index)
        attention = EncoderAttention(*heads, ("attention.qkv_proj",), "attention.o_proj", rope=rope)
        size, inputs = self.intermediate_size, ("up_gate_proj",)
        mlp = Mlp(size, self.hidden_act, bias=True, inputs=inputs, is_gate_last=True)
        return Sequential(
            Residual(attention),
            self.layer_norm("attn_ln"),
            Residual(mlp),
            self.layer_norm("mlp_ln"),
        )

    def rope_keys(self, index: int) -> dict[str, Any]:
        """Its fixed NTK scaling multiplies theta, and slows every frequency by one further step."""
        if (keys := super().rope_keys(index)).get("type") != "ntk":
            return keys
        ntk = _Ntk.model_validate(keys)
        step = ntk.factor ** (2 / self.head_size(index))
        return {"rope_type": "linear", "rope_theta": ntk.rope_theta * ntk.factor, "factor": step}


class NewGte(Gte):
    """As Alibaba publishes it, for its own code."""

    model_type = "new"

    rope_theta: Positive = 10_000
