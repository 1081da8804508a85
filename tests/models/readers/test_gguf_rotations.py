"""Files whose matrices are stored for rotated inputs, against the same model unrotated."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from despina.convert import SourceSettings, prepare
from despina.errors import SetupError
from despina.models.readers.gguf.file import GgufFile
from despina.models.readers.gguf.form import swapped_axes
from tests.models.readers.test_gguf import EIGHT_BITS, distance, logits, wide_llama
from tests.support.gguf_files import converted, rewrite

ROTATED = ("attn_q", "attn_k", "attn_output", "attn_qkv", "ffn_up", "ffn_down", "ssm_out", "output")


def rotated_file(source, size, kind=None, **changes):
    """As llama.cpp defines it: a matrix is stored times its signs, and then times Sylvester's."""
    rng, stored = np.random.default_rng(0), GgufFile.read([source]).keys
    index = np.arange(size)
    sylvester = (-1) ** np.vectorize(int.bit_count)((index[:, None] & index).astype(object))
    signs, tensors = {}, {}
    for each in gguf.GGUFReader(source).tensors:
        module, width = each.name.split(".")[-2], int(each.shape[0])
        if module not in (*ROTATED, "token_embd") or width % size or "weight" not in each.name:
            continue
        weights = gguf.dequantize(each.data, each.tensor_type)
        if module == "ssm_out" and changes.get("gdn_v_grouped"):
            key_heads, heads = (
                stored[f"qwen35.ssm.{k}"] for k in ("group_count", "time_step_rank")
            )
            weights = weights[:, swapped_axes(heads // key_heads, key_heads, width)]
        runs = (weights * signs.setdefault(width, rng.choice([-1, 1], width))).reshape(-1, size)
        weights = (runs @ sylvester / size**0.5).astype(np.float32).reshape(weights.shape)
        tensors[each.name] = weights
    keys = {
        "version": 1,
        "block_size": size,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": list(signs),
        "sign_values": np.concatenate(list(signs.values())).tolist(),
        "weight_names": [name for name in tensors if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
    }
    keys = {f"prism.hadamard.{key}": value for key, value in (keys | changes).items()}
    return rewrite(
        source, source.with_name("rotated.gguf"), keys, kind and (lambda _: kind), tensors
    )


def test_a_tied_model_answers_as_it_did_before_it_was_rotated(tmp_path):
    source = wide_llama(tmp_path, lambda _: Type.F32)
    exact = logits(source, "none")
    assert distance(logits(rotated_file(source, 128, Type.Q8_0)), exact) < EIGHT_BITS
    assert distance(logits(rotated_file(source, 256), "none"), exact) < 1e-3


@pytest.mark.parametrize("is_grouped", [False, True])
def test_value_heads_are_rotated_in_either_order(is_grouped, tmp_path):
    source = converted(tmp_path, "qwen3_5")
    path = rotated_file(source, 64, Type.Q8_0, gdn_v_grouped=is_grouped)
    assert "blk.0.ssm_out.weight" in GgufFile.read([path]).keys["prism.hadamard.weight_names"]
    assert distance(logits(path), logits(source, "none")) < EIGHT_BITS


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "unknown prism.hadamard.version '3'"),
        ({"block_size": 32}, "rotates runs of 32"),
        ({"sign_widths": [128, 128]}, "no rotation that fits"),
        ({"sign_values": [1]}, "do not fit their widths"),
    ],
)
def test_another_rotation_is_refused(change, words, tmp_path):
    path = rotated_file(wide_llama(tmp_path, lambda _: Type.F32), 64, **change)
    with pytest.raises(SetupError, match=words):
        prepare(str(path), SourceSettings())
