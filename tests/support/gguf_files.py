"""GGUF files that llama.cpp's own converter made of the tiny checkpoints in `families.py`
and `encoder_cases.py`.

Each is kept as a zstd patch against its checkpoint's seeded weights, and so takes a few kilobytes.
scripts/references/record_gguf.py makes them.
"""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from backports import zstd

from tests.support import encoder_cases, heads, towers
from tests.support.families import CASES, recording
from tests.support.tiny import random_weights

PATCHES = Path(__file__).parents[1] / "data/gguf"


class GgufCase(NamedTuple):
    #: Keys of the checkpoint that GGUF has no place for.
    overrides: dict | None = None
    #: Of the converter.
    options: tuple[str, ...] = ()


_PLAIN = """
llama2-linear llama3 smollm2 smollm3 mistral3 mistral3-untied qwen2.5-yarn qwen3 phi3 phi3-long
granite olmo3 gemma3_text-plain gemma4_text gemma4_text-e gemma4_text-moe gpt2 granitemoe olmoe
granitemoeshared qwen2_moe-plain qwen3_moe-plain glm4_moe qwen3_5 lfm2-plain lfm3 lfm3_vl nemotron_h
nemotron_h-moe olmo2 qwen3_vl qwen3_vl_moe deepseek_v2 deepseek_v3 glm4_moe_lite mistral4
"""
#: By the name in `families.CASES`.
GGUF_CASES = {
    **dict.fromkeys(_PLAIN.split(), GgufCase()),
    "llama-biased": GgufCase(options=("fuse_qkv",)),
    "qwen3_5_moe": GgufCase(options=("fuse_gate_up_exps", "fuse_qkv")),
    "mixtral": GgufCase({"sliding_window": 40, "layer_types": None}),
    "gpt_oss": GgufCase({"swiglu_limit": 1.5}),
    "granitemoehybrid": GgufCase({"time_step_limit": [0.4, 1.0]}),
    "granitemoehybrid-dense": GgufCase({"position_embedding_type": "rope"}),
    "qwen3_next": GgufCase({"norm_topk_prob": False}),
    "lfm2_moe": GgufCase({"routed_scaling_factor": 2.0}),
}
_POOLING = "bert nomic_bert embeddinggemma qwen3 bert-reranker qwen3-reranker xlm-roberta-reranker"
#: Each with its name in `encoder_cases.CASES`.
POOLING_CASES = {f"pooling-{name}": name for name in _POOLING.split()}
_MMPROJ = "smolvlm qwen3_5 qwen3_vl gemma3 gemma4-e gemma4 gemma4_unified mistral3 lfm2_vl"
#: Each with its name in `towers.TOWERS`.
MMPROJ_CASES = {f"mmproj-{name}": name for name in _MMPROJ.split()}
#: Files with a draft head, each with its name in `heads.HEADS`.
HEAD_CASES = {f"head-{name}": name for name in ("qwen3_5", "glm4_moe")}


def patch_base(name):
    """The checkpoint's weights, and also the transposes of those that the converter turns."""
    if name in MMPROJ_CASES:
        return _prefix(towers.seeded_weights(MMPROJ_CASES[name]).values())
    if name in POOLING_CASES:
        shapes = encoder_cases.recording(POOLING_CASES[name])["shapes"]
        dense = [{"linear.weight": shape} for shape in ((96, 64), (64, 96))]
        groups = map(encoder_cases.random_tensors, [shapes, *dense])
        return _prefix(each for group in groups for each in group.values())
    of_head = heads.recording(name := HEAD_CASES[name])["shapes"] if name in HEAD_CASES else {}
    family, shapes = CASES[name].model_type, recording(name)["forms"]["published"]["shapes"]
    shapes |= of_head
    weights = [random_weights(key, shape, family, 0).astype("f4") for key, shape in shapes.items()]
    if family in ("gpt2", "gpt_oss", "qwen3_vl_moe_text"):
        weights += [each.swapaxes(-1, -2) for each in weights if each.ndim > 1]
    for each in [each for key, each in zip(shapes, weights, strict=False) if "kv_b_proj" in key]:
        weights += [head[:32].T for head in np.split(each, 4)]  # The keys' part of each head.
    return _prefix(weights)


def _prefix(weights):
    return zstd.ZstdDict(b"".join(each.tobytes() for each in weights), is_raw=True).as_prefix


def converted(folder, name="smollm2"):
    """The converter's float32 file, byte for byte."""
    path = Path(folder) / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(zstd.decompress((PATCHES / f"{name}.zst").read_bytes(), patch_base(name)))
    return path


def rewrite(source, path, keys=None, type_of=None, tensors=None, **writer_options):
    """A copy, by the `gguf` package. A key or a tensor that is given as None is left out.

    `type_of(module)` is the type to give a matrix. One that is given as bytes has it already.
    """
    reader = gguf.GGUFReader(source)
    stored = {k: each.contents() for k, each in reader.fields.items() if not k.startswith("GGUF.")}
    stored |= keys or {}
    writer = gguf.GGUFWriter(path, stored.pop("general.architecture"), **writer_options)
    for key, value in stored.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (
        {each.name: each.data for each in reader.tensors} | (tensors or {})
    ).items():
        if values is None:
            continue
        kind, module = None, name.removesuffix(".weight")
        if values.dtype == np.uint8:
            kind = type_of(module)
        elif type_of and _may_be_quantised(name, values):
            values = gguf.quantize(values, kind := type_of(module))
        writer.add_tensor(name, np.array(values), None, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _may_be_quantised(name, values):
    is_matrix = values.ndim > 1 and name.endswith(".weight") and values.shape[-1] % 32 == 0
    return is_matrix and "gate_inp" not in name
