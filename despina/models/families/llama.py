"""Llama 2 and 3, TinyLlama and SmolLM2."""

from despina.models.family import Family


class Llama(Family):
    model_type = "llama"
    wrapper = "idefics3"

    attention_bias: bool = False
    mlp_bias: bool = False
