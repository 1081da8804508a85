"""Llama 2 and 3, TinyLlama and SmolLM2."""

from despina.models.family import Family
from despina.models.readers.gguf.form import GgufForm, rope_pairs


class Llama(Family):
    model_type = "llama"
    wrapper = "idefics3"
    gguf = GgufForm(("llama",), undo=(rope_pairs,))

    attention_bias: bool = False
    mlp_bias: bool = False
