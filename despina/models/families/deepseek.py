"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, with routed and shared experts."""

from dataclasses import replace
from typing import Any, Literal

from gguf import ExpertGatingFuncType
from pydantic import Field, NonNegativeInt, PositiveInt

from despina.models.config import InvalidConfig, Positive
from despina.models.families.glm4_moe import SharedExperts
from despina.models.heads.head import DraftHead
from despina.models.layers.latent_attention import LatentAttention
from despina.models.layers.moe import Router
from despina.models.readers.gguf.form import Header, Json, Layer


def latent_keys(header: Header) -> Json:
    """The sizes come from the tensors, since converters give the keys for them other meanings."""
    keys, shapes, num_heads = header.keys, header.shapes, header.config["num_attention_heads"]
    queries = shapes.get("blk.0.attn_q_b.weight") or shapes["blk.0.attn_q.weight"]
    rope = header.config["rope_parameters"] | {"partial_rotary_factor": None}
    if tenth := rope.get("mscale_all_dim"):  # No file has `mscale`. In every model it is the same.
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)
    return {
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys["attention.kv_lora_rank"],
        "qk_rope_head_dim": keys["rope.dimension_count"],
        "qk_nope_head_dim": queries[0] // num_heads - keys["rope.dimension_count"],
        "v_head_dim": shapes["blk.0.attn_output.weight"][1] // num_heads,
        "rope_parameters": rope,
    }


def _by_routing(header: Header) -> Json:
    """Several families share this architecture, and the first files leave much unsaid."""
    keys, config = header.keys, latent_keys(header)
    has_bias = any(name.endswith("exp_probs_b.bias") for name in header.shapes)
    if has_bias or keys.get("expert_gating_func") == ExpertGatingFuncType.SIGMOID:
        if "expert_group_count" not in keys and keys["expert_count"] == 256:
            return config | {"n_group": 8, "topk_group": 4}  # V3 and R1.
        return config
    if "attention.temperature_scale" in keys:  # Mistral Large 3.
        beta = {"llama_4_scaling_beta": keys["attention.temperature_scale"]}
        return config | {
            "model_type": "mistral4",
            "rope_parameters": config["rope_parameters"] | beta,
        }
    # Of V2's sizes, only Lite chooses among all its experts.
    method = "group_limited_greedy" if keys["expert_count"] == 160 else "greedy"
    return config | {"model_type": DeepseekV2.model_type, "topk_method": method}


def _one_layout(layer: Layer) -> None:
    """Some files have the matrix of the heads both whole and parted."""
    if "attn_kv_b.weight" in layer:
        layer.pop("attn_k_b.weight", None)
        layer.pop("attn_v_b.weight", None)


class LatentFamily(SharedExperts):
    gguf = SharedExperts.gguf.like(
        config={"norm_topk_prob": False, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1},
        names={
            "attn_q_a": "self_attn.q_a_proj",
            "attn_q_a_norm": "self_attn.q_a_layernorm",
            "attn_q_b": "self_attn.q_b_proj",
            "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
            "attn_kv_a_norm": "self_attn.kv_a_layernorm",
            "attn_kv_b": "self_attn.kv_b_proj",
            "attn_k_b": "self_attn.k_b_proj",
            "attn_v_b": "self_attn.v_b_proj",
        },
        undo=(_one_layout,),
    )
    inert_keys = ("aux_loss_alpha", "seq_aux", "ep_size", "num_nextn_predict_layers")

    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    moe_layer_freq: Literal[1] = 1

    def mixer(self, index: int) -> LatentAttention:
        rope = self.rope(index)
        assert rope
        return LatentAttention(
            self.num_attention_heads,
            self.kv_lora_rank,
            self.q_lora_rank,
            self.qk_nope_head_dim,
            self.qk_rope_head_dim,
            self.v_head_dim,
            rope,
            self.rope_interleave,
            self.attention_bias,
        )

    def head_size(self, index: int) -> int:
        return self.qk_rope_head_dim

    def softmax_router(self) -> Router:
        """It needs no bias to balance the load."""
        router = super().router()
        return replace(router, routing=replace(router.routing, scoring="softmax"), choice_bias=None)


class DeepseekV2(LatentFamily):
    model_type = "deepseek_v2"

    rope_interleave: Literal[True] = True
    first_k_dense_replace: NonNegativeInt = 0
    moe_intermediate_size: PositiveInt = 1407
    n_shared_experts: PositiveInt = 2
    scoring_func: Literal["softmax"] = "softmax"
    #: So groups play no part.
    topk_method: Literal["greedy"] = "greedy"
    n_group: Any = None
    topk_group: Any = None
    #: Transformers would ignore another value, and the model's own code would not.
    norm_topk_prob: Literal[False] = False
    mlp_bias: Literal[False] = False

    def router(self) -> Router:
        return self.model_copy(update={"n_group": 1, "topk_group": 1}).softmax_router()


class DeepseekV3(LatentFamily):
    model_type = "deepseek_v3"
    gguf = LatentFamily.gguf.like("deepseek2", derive=_by_routing)

    intermediate_size: PositiveInt = 18432
    max_position_embeddings: int = Field(4096, ge=2)
    first_k_dense_replace: NonNegativeInt = 3
    moe_intermediate_size: PositiveInt = 2048
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"


class Glm4MoeLite(LatentFamily):
    model_type = "glm4_moe_lite"

    intermediate_size: PositiveInt = 10240
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(202752, ge=2)
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    moe_intermediate_size: PositiveInt = 1536
    num_experts_per_tok: PositiveInt = 4
    routed_scaling_factor: Positive = 1.8
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def draft_head(self) -> DraftHead:
        return LatentFamily.draft_head(self.model_copy(update={"mlp_layer_types": None}))

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return index == 0
        if len(self.mlp_layer_types) != self.num_hidden_layers:
            raise InvalidConfig("mlp_layer_types must have an entry for each layer")
        return self.mlp_layer_types[index] == "dense"
