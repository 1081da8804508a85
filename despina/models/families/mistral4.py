"""Mistral Small 4: DeepSeek's attention, which sharpens as Ministral 3's does."""

from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from despina.models.config import Unsupported
from despina.models.families.deepseek import LatentFamily, latent_keys
from despina.models.families.mistral import Sharpening
from despina.models.layers.latent_attention import LatentAttention
from despina.models.layers.moe import Router
from despina.models.readers.gguf.form import Header, Json

_BETA = 0.1
_ROPE = {
    "rope_type": "yarn",
    "factor": 128,
    "original_max_position_embeddings": 8192,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": _BETA,
}


def _with_temperature(header: Header) -> Json:
    """llama.cpp's converter drops it from Transformers' checkpoints."""
    config, beta = latent_keys(header), header.keys.get("attention.temperature_scale", _BETA)
    return config | {"rope_parameters": config["rope_parameters"] | {"llama_4_scaling_beta": beta}}


class Mistral4(LatentFamily, Sharpening):
    model_type = "mistral4"
    gguf = LatentFamily.gguf.like("mistral4", derive=_with_temperature)

    intermediate_size: PositiveInt = 12288
    max_position_embeddings: int = Field(1048576, ge=2)
    rope_parameters: dict[str, Any] | None = _ROPE
    q_lora_rank: PositiveInt | None = 1024
    kv_lora_rank: PositiveInt = 256
    qk_nope_head_dim: PositiveInt = 64
    first_k_dense_replace: NonNegativeInt = 0
    moe_intermediate_size: PositiveInt = 2048
    num_experts_per_tok: PositiveInt = 4

    def mixer(self, index: int) -> LatentAttention:
        return replace(super().mixer(index), temperature=self.temperature(index))

    def router(self) -> Router:
        return self.softmax_router()

    def rope_keys(self, index: int) -> dict[str, Any]:
        """Here the factor only repeats how much of a whole head `qk_rope_head_dim` is."""
        keys, size = super().rope_keys(index), self.qk_rope_head_dim
        factor = keys.pop("partial_rotary_factor", None)
        if factor not in (None, size / (size + self.qk_nope_head_dim)):
            raise Unsupported("partial_rotary_factor", factor)
        return keys
