"""The tiny checkpoints whose logits were recorded from Transformers, in version 4's spelling."""

from pathlib import Path
from typing import NamedTuple

from tests.support.tiny import tiny_checkpoint

RECORDING = Path(__file__).parents[1] / "data/reference/families.json"

#: Longer than any window below, and than a KV block.
TOKEN_IDS = [(37 * position**2 + 11) % 300 for position in range(48)]
POSITIONS = [0, 7, 16, 31, 40, 47]
COLUMNS = list(range(40, 120, 5))


class Case(NamedTuple):
    family: str
    #: Each of these changes the logits, so a converter that ignored it would be caught.
    decisive: dict
    other: dict | None = None

    def write(self, path):
        return tiny_checkpoint(path, self.family, **self.decisive, **(self.other or {}))


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + index / 4 for index in range(12)],
    "long_factor": [8.0] * 12,
}

CASES = {
    "llama2": Case(
        "llama",
        {"rms_norm_eps": 1e-2},
        {"num_key_value_heads": 4, "sentencepiece": True, "dtype": "float16", "shards": 3},
    ),
    "llama2-linear": Case("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama2-dynamic": Case("llama", {}, {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "llama3": Case("llama", {"rope_theta": 500_000.0, "rope_scaling": _LLAMA3}, {"head_dim": 64}),
    "llama-biased": Case("llama", {}, {"attention_bias": True, "mlp_bias": True}),
    "tinyllama": Case("llama", {}, {"num_attention_heads": 8, "num_key_value_heads": 1}),
    "smollm2": Case(
        "llama",
        {"rope_theta": 100_000.0},
        {"tie_word_embeddings": True, "hidden_size": 144, "intermediate_size": 200},
    ),
    "mistral": Case("mistral", {"sliding_window": 10}),
    "qwen2": Case(
        "qwen2", {}, {"sliding_window": 10, "use_sliding_window": False, "max_window_layers": 0}
    ),
    "qwen2-window": Case(
        "qwen2", {"sliding_window": 10, "use_sliding_window": True, "max_window_layers": 1}
    ),
    "qwen2.5-yarn": Case("qwen2", {"rope_scaling": _YARN}, {"tie_word_embeddings": True}),
    "qwen3": Case("qwen3", {"rope_theta": 1_000_000.0}),
    "phi3": Case("phi3", {"sliding_window": 10}),
    "phi3-longrope": Case(
        "phi3",
        {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 64},
        {"partial_rotary_factor": 0.75},
    ),
    "gemma3": Case(
        "gemma3_text",
        {
            "sliding_window": 10,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 48,
            "rope_theta": 50_000.0,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {"num_hidden_layers": 3},
    ),
    "gemma3-defaults": Case("gemma3_text", {}, {"num_hidden_layers": 6}),
    "gpt2": Case("gpt2", {"layer_norm_epsilon": 1e-2}),
    "gpt2-gelu": Case("gpt2", {"activation_function": "gelu"}, {"n_inner": 192}),
}
