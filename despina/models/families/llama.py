"""Llama 2 and 3, TinyLlama and SmolLM2."""

from despina.models.family import WithAttentionBias
from despina.models.graph import Module
from despina.models.layers.mlp import Mlp
from despina.models.readers.gguf.form import GgufForm, Json, rope_pairs


def _name_llama_3s_pre_tokenizer(keys: Json) -> None:
    """Its first GGUF files, which Ollama still has, were made before there was such a key."""
    if keys.get("tokenizer.ggml.tokens", [])[128009:128010] == ["<|eot_id|>"]:
        keys.setdefault("tokenizer.ggml.pre", "llama-bpe")


class Llama(WithAttentionBias):
    model_type = "llama"
    wrappers = ("idefics3", "smolvlm")
    gguf = GgufForm(("llama",), mend=_name_llama_3s_pre_tokenizer, undo=(rope_pairs,))

    mlp_bias: bool = False

    def mlp(self, index: int) -> Module:
        return Mlp(self.intermediate_size, self.hidden_act, bias=self.mlp_bias)
