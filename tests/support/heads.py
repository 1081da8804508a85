"""Tiny draft heads, and what their references made of each.

scripts/references/record_heads.py asks for their tensors' shapes, and for their logits.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from tests.support import families
from tests.support.tiny import random_weights

RECORDINGS = Path(__file__).parents[1] / "data/reference/heads.json"

#: The head drafts after so many tokens of `families.TOKEN_IDS`, and is then given the next ones.
LENGTHS = [2, 17, 49, 150]
DEPTH = 3
VOCAB_SIZE = families.CASES["llama3"].config()["vocab_size"]
#: Among the common tokens, and among the rare.
COLUMNS = [3, 20, 41, 63, 64, 100, 200, VOCAB_SIZE - 1]


class HeadCase(NamedTuple):
    #: In `families.CASES`.
    target: str
    #: Of a head that is published apart from its target.
    config: dict | None = None


_LAYER = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1}
_LAYER |= {"vocab_size": VOCAB_SIZE, "num_attention_heads": 4, "num_key_value_heads": 1}
_LLAMA = _LAYER | {"model_type": "llama", "rope_theta": 500.0}
_GEMMA = families.CASES["gemma4_text-e"].config() | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 3,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
}
_ASSISTANT = {"model_type": "gemma4_assistant", "backbone_hidden_size": 144, "text_config": _GEMMA}
_NUM_CLUSTERS = next(count for count in range(4, VOCAB_SIZE + 1) if VOCAB_SIZE % count == 0)

HEADS = {
    **{name: HeadCase(name) for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe")},
    **{name: HeadCase(name) for name in ("deepseek_v3", "glm4_moe_lite")},
    "eagle3": HeadCase("gemma3_text-plain", _LLAMA | {"draft_vocab_size": 100}),
    "eagle3-speculators": HeadCase(
        "qwen3_5_text",
        {
            "architectures": ["Eagle3Speculator"],
            "draft_vocab_size": 100,
            "transformer_layer_config": _LLAMA | {"hidden_size": 64},
            "target_hidden_size": 128,
            "eagle_aux_hidden_state_layer_ids": [1, 0, 2],
            "norm_before_residual": True,
            "norm_before_fc": True,
        },
    ),
    "gemma4_assistant": HeadCase("gemma4_text-e", _ASSISTANT),
    "gemma4_assistant-clusters": HeadCase(
        "gemma4_text-e",
        _ASSISTANT
        | {"use_ordered_embeddings": True, "num_centroids": _NUM_CLUSTERS}
        | {"centroid_intermediate_top_k": 3},
    ),
}


def recording(name):
    return json.loads(RECORDINGS.read_text())[name]


def head_weights(shapes):
    order = np.random.RandomState(0).permutation(VOCAB_SIZE)
    special = {
        "masked_embedding.token_ordering": order,
        "d2t": np.sort(order[:100]) - np.arange(100),
        "t2d": np.isin(np.arange(VOCAB_SIZE), order[:100]),
    }
    return {
        name: special[name] if name in special else random_weights(name, shape, "", 0).astype("f4")
        for name, shape in shapes.items()
    }


def write_head(folder, name, shapes=None):
    """Gives the target's folder, and the head's if it has one of its own."""
    target, config = HEADS[name]
    shapes = recording(name)["shapes"] if shapes is None else shapes
    if config is None:
        shapes = families.recording(target)["forms"]["published"]["shapes"] | shapes
        return families.write_random(folder / name, families.CASES[target].config(), shapes), None
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(config))
    save_file(head_weights(shapes), folder / name / "model.safetensors")
    return families.write_case(folder / target, target), folder / name
