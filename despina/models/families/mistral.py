"""Mistral and Ministral: Llama with a sliding window."""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, PositiveInt

from despina.models.config import Positive
from despina.models.family import AttentionType, Family, WithLayerTypes, WithWindow
from despina.models.layers.attention import Attention, Temperature
from despina.models.readers.gguf.form import GgufForm, Header, Json, Unreadable, rope_pairs

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def _temperature(header: Header) -> Json:
    if "rope.scaling_beta" in header.keys and "rope.scaling.factor" not in header.keys:
        raise Unreadable("lacks its rope's scaling, as Ollama's first files of Ministral 3 do")
    beta = {"llama_4_scaling_beta": header.keys["attention.temperature_scale"]}
    return {"rope_parameters": header.config["rope_parameters"] | beta}


class Mistral(WithWindow, WithLayerTypes):
    model_type = "mistral"
    wrappers = ("mistral3",)
    gguf = GgufForm(("mistral3",), defaults={"tokenizer.ggml.pre": "tekken"}, undo=(rope_pairs,))

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: int = Field(131072, ge=2)
    sliding_window: PositiveInt | None = 4096
    #: Transformers takes a Mistral that has these for a Ministral.
    layer_types: list[AttentionType] | None = None


class Ministral(Mistral):
    model_type = "ministral"


class _TemperatureKeys(BaseModel):
    llama_4_scaling_beta: float = Field(ge=0, allow_inf_nan=False)
    original_max_position_embeddings: PositiveInt


class Sharpening(Family):
    """Its attention sharpens with the position, by a rule that is kept among the rope's keys."""

    def temperature(self, index: int) -> Temperature:
        defaults = {"original_max_position_embeddings": self.max_position_embeddings}
        keys = _TemperatureKeys.model_validate(defaults | super().rope_keys(index))
        rope = self.rope(index)
        reach = max(self.max_position_embeddings, rope.context_length if rope else 0)
        return Temperature(keys.llama_4_scaling_beta, keys.original_max_position_embeddings, reach)

    def rope_keys(self, index: int) -> dict[str, Any]:
        return super().rope_keys(index) | {"llama_4_scaling_beta": None}


class Ministral3(Sharpening, WithWindow):
    model_type = "ministral3"
    gguf = Mistral.gguf.like("mistral3", when="attention.temperature_scale", derive=_temperature)

    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 128
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: int = Field(262144, ge=2)
    rope_parameters: dict[str, Any] | None = _MINISTRAL3_ROPE

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), temperature=self.temperature(index))
