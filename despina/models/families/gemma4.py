"""Gemma 4: wider heads in full layers, and in the E forms shared KV and per-layer embeddings."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from despina.kernels.schema import Routing
from despina.models.config import InvalidConfig, Positive
from despina.models.decoder import Decoder
from despina.models.families.gemma3 import Gemma, Gemma3
from despina.models.family import FULL, MAX_LAYERS, SLIDING
from despina.models.graph import Module
from despina.models.layers.attention import Attention
from despina.models.layers.containers import Residual, Scale, Sequential, SoftCap, Sum
from despina.models.layers.embedding import PerLayerEmbeddings, PerLayerInput
from despina.models.layers.mlp import Mlp
from despina.models.layers.moe import Moe, Router, expert_activation
from despina.models.readers.gguf.form import Header, Json

_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}


def _mend_tokenizer(keys: Json) -> None:
    keys["tokenizer.ggml.add_bos_token"] = True  # The first files wrongly say otherwise.
    if keys.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in keys:  # Ollama's.
        keys["tokenizer.ggml.model"] = "gemma4"


def _keys_of_gguf(header: Header) -> Json:
    keys, config, shapes = header
    kv_heads, sizes = (
        keys[key] if isinstance(keys[key], list) else [keys[key]] * config["num_hidden_layers"]
        for key in ("attention.head_count_kv", "feed_forward_length")
    )
    head_sizes = {FULL: config["global_head_dim"], SLIDING: config["head_dim"]}
    full = f"blk.{config['layer_types'].index(FULL)}"
    return {
        "attention_k_eq_v": not shapes.keys() & {f"{full}.attn_{x}.weight" for x in ("v", "qkv")},
        "per_layer_config": {
            str(index): {"head_dim": head_sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(config["layer_types"])
        },
        "use_double_wide_mlp": sizes[-1] > sizes[0],
        "vocab_size_per_layer_input": config["vocab_size"],
    }


class _Heads(BaseModel, extra="forbid", frozen=True):
    """Where a layer's heads differ from the config's."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Gemma):
    model_type = "gemma4_text"
    wrappers = ("gemma4",)
    gguf = Gemma3.gguf.like(
        "gemma4",
        mend=_mend_tokenizer,
        keys={
            "head_dim": "attention.key_length_swa",
            "global_head_dim": "attention.key_length",
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": "embedding_length_per_layer_input",
            "top_k_experts": "expert_used_count",
        },
        derive=_keys_of_gguf,
        names={
            "per_layer_token_embd": "embed_tokens_per_layer",
            "per_layer_model_proj": "per_layer_model_projection",
            "per_layer_proj_norm": "per_layer_projection_norm",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "ffn_gate_up_exps.weight": "experts.gate_up_proj",
            "ffn_down_exps.weight": "experts.down_proj",
        },
        undo=(),
    )

    vocab_size: PositiveInt = 262144
    num_hidden_layers: int = Field(30, gt=0, le=MAX_LAYERS)
    sliding_window: PositiveInt = 512
    rope_scaling: None = None
    final_logit_softcapping: Positive | None = None
    #: With `vision`, an image's tokens see each other in the layers that have a window.
    use_bidirectional_attention: Literal["vision"] | None = None
    pad_token_id: NonNegativeInt | None = 0
    attention_k_eq_v: bool = False
    #: Transformers 5 saves the next two as `per_layer_config`.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _Heads] | None = None
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        if size := self.hidden_size_per_layer_input:
            if self.vocab_size_per_layer_input < self.vocab_size:
                raise InvalidConfig("vocab_size_per_layer_input must cover vocab_size")
            norm = self.norm("per_layer_projection_norm")
            inputs = PerLayerEmbeddings(
                self.vocab_size_per_layer_input,
                self.num_hidden_layers,
                size,
                norm,
                self.pad_token_id or 0,
            )
            decoder = replace(decoder, before_layers=inputs)
        if self.final_logit_softcapping:
            decoder = replace(decoder, after_head=SoftCap(self.final_logit_softcapping))
        # Published checkpoints keep the projections that layers with shared KV do not use.
        shared = range(self._num_kv_layers, self.num_hidden_layers)
        unused = tuple(rf"\.layers\.{index}\.self_attn\.[kv]_" for index in shared)
        return replace(
            decoder, naming=replace(decoder.naming, ignored=decoder.naming.ignored + unused)
        )

    def layer(self, index: int) -> Module:
        blocks = [super().layer(index)]
        if size := self.hidden_size_per_layer_input:
            own_input = PerLayerInput(index, size, self.hidden_act)
            blocks.append(Residual(own_input, self.norm("post_per_layer_input_norm")))
        return Sequential(*blocks, Scale("layer_scalar"))

    def attention(self, index: int) -> Attention:
        attention, layer_types = super().attention(index), self.get_layer_types()
        num_kv_heads = self._heads(index).num_key_value_heads or attention.num_kv_heads
        sees_ahead = bool(self.use_bidirectional_attention and attention.window)
        attention = replace(attention, num_kv_heads=num_kv_heads, scale=1, sees_ahead=sees_ahead)
        norms = (self.norm("q_norm"), self.norm("k_norm"), self.norm(None))
        if index < self._num_kv_layers:
            has_no_values = self.attention_k_eq_v and layer_types[index] == FULL
            return replace(
                attention, head_norms=norms, inputs=attention.inputs[: 2 if has_no_values else 3]
            )
        sources = [
            each for each in range(self._num_kv_layers) if layer_types[each] == layer_types[index]
        ]
        if not sources or self._heads(sources[-1]) != self._heads(index):
            raise InvalidConfig(
                "num_kv_shared_layers leaves a layer with no KV of its kind to read"
            )
        return replace(attention, head_norms=norms[:1], kv_source=f"model.layers.{sources[-1]}.")

    def feed_forward(self, index: int) -> Module:
        dense, norm, width = super().feed_forward(index), self.norm, self.hidden_size
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise InvalidConfig("experts need num_experts, top_k_experts and moe_intermediate_size")
        router = Router(
            Routing(self.num_experts, self.top_k_experts),
            "router.proj",
            gain="router.per_expert_scale",
            before=Sequential(norm(None), Scale("router.scale", width), Scale(width**-0.5)),
        )
        experts = Moe(
            router,
            self.moe_intermediate_size,
            expert_activation(self.hidden_act),
            name=None,
            before=norm("pre_feedforward_layernorm_2"),
        )
        return Sum(
            Sequential(dense, norm("post_feedforward_layernorm_1")),
            Sequential(experts, norm("post_feedforward_layernorm_2")),
        )

    def mlp(self, index: int) -> Module:
        is_wide = self.use_double_wide_mlp and index >= self._num_kv_layers
        return Mlp(self.intermediate_size * (2 if is_wide else 1), self.hidden_act)

    def head_size(self, index: int) -> int:
        return self._heads(index).head_dim or super().head_size(index)

    def get_layer_types(self) -> list[str]:
        return [*super().get_layer_types()[:-1], FULL]

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % 6 else FULL

    def rope_keys(self, index: int) -> dict[str, Any]:
        keys = self.rope_keys_by_layer_type(index, {FULL: 1_000_000, SLIDING: 10_000})
        return keys if self.rope_parameters else keys | _ROPES[self.get_layer_types()[index]]

    @property
    def _num_kv_layers(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def _heads(self, index: int) -> _Heads:
        if "per_layer_config" in self.model_fields_set:
            return (self.per_layer_config or {}).get(index, _Heads())
        if self.get_layer_types()[index] == SLIDING:
            return _Heads()
        num_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Heads(head_dim=self.global_head_dim, num_key_value_heads=num_kv_heads)


class Gemma4Unified(Gemma4):
    model_type = "gemma4_unified_text"
    wrappers = ("gemma4_unified",)

    max_position_embeddings: int = Field(262144, ge=2)
    sliding_window: PositiveInt = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Literal[0] | None = None
    enable_moe_block: Literal[False] = False

    def attention(self, index: int) -> Attention:
        """Transformers lets an image's tokens see each other in every layer of this form."""
        return replace(super().attention(index), sees_ahead=bool(self.use_bidirectional_attention))
