"""Measures a conversion's peak memory, and the time and memory of a first and a second start.

    python -m scripts.benchmark.large_model MODEL [--quantization int8] [serve's other flags]
    python -m scripts.benchmark.large_model FOLDER --random-layers 6

The second form first writes random weights in the shape of Qwen3-30B-A3B, which has 48 layers.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from tests.support.server import DESPINA, Server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, HIDDEN, INNER, EXPERTS, HEADS, KV_HEADS, HEAD = 151936, 2048, 768, 128, 32, 4, 128
CONFIG = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 6144,
    "moe_intermediate_size": INNER,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--random-layers", type=int)
    arguments, flags = parser.parse_known_args()
    if arguments.random_layers:
        # Apart, because the peak of this process's memory would count as its children's too.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(
                write_random_mixture, Path(arguments.model), arguments.random_layers
            ).result()
    model = [arguments.model, "--quantization", arguments.quantization]
    measure_conversion(model)
    for name in ("first start", "second start"):
        measure_start(name, [*model, *flags])


def write_random_mixture(folder: Path, num_layers: int) -> None:
    """Each tensor is a stretch of one random array, which is quick and as hard to round."""
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(2**24, np.float32)).astype(bfloat16)

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.ones(shape, bfloat16)
        start = random.integers(len(pool) // 2)
        return np.resize(pool[start : start + np.prod(shape)], shape)

    ends = dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN))
    shards = [ends | {"model.norm": (HIDDEN,)}, *map(_layer_shapes, range(num_layers))]
    folder.mkdir(parents=True)
    weight_map = {}
    for number, shapes in enumerate(shards):
        tensors = {f"{name}.weight": tensor(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / (file := f"model-{number}.safetensors"))
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": num_layers}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)


def _layer_shapes(layer: int) -> dict[str, tuple[int, ...]]:
    shapes = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "mlp.gate": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS):
        scope = f"mlp.experts.{expert}"
        shapes |= dict.fromkeys([f"{scope}.gate_proj", f"{scope}.up_proj"], (INNER, HIDDEN))
        shapes[f"{scope}.down_proj"] = (HIDDEN, INNER)
    return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}


def measure_conversion(model: list[str]) -> None:
    """The peak counts the pages of mapped files too."""
    process = subprocess.Popen([DESPINA, "pull", *model], stderr=subprocess.PIPE, text=True)
    for line in process.stderr:
        peak = _megabytes(Path(f"/proc/{process.pid}/status"), "VmHWM")
        print(f"{line.strip()} (peak so far: {peak:,} MB)", flush=True)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = usage.ru_utime + usage.ru_stime
    print(f"conversion: peak {usage.ru_maxrss * 1024 // 10**6:,} MB, {seconds:.0f} s of CPU")


def measure_start(name: str, arguments: list[str]) -> None:
    """PSS counts a page that several processes share once."""
    began = time.monotonic()
    with Server(*arguments) as server:
        seconds, launcher = time.monotonic() - began, psutil.Process(server.process.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        cpu_seconds = sum(sum(each.cpu_times()[:4]) for each in processes)
        rollups = [Path(f"/proc/{each.pid}/smaps_rollup") for each in processes]
        memory, huge = (
            sum(_megabytes(rollup, field) for rollup in rollups)
            for field in ("Pss", "FilePmdMapped|AnonHugePages")
        )
        print(
            f"{name}: ready in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {memory:,} MB of PSS; "
            f"the processes map {huge:,} MB in huge pages",
            *re.findall("The weights take.*", server.log),
            sep="\n  ",
            flush=True,
        )


def _megabytes(file: Path, field: str) -> int:
    kibibytes = re.findall(rf"^(?:{field}):\s+(\d+)", file.read_text(), re.MULTILINE)
    return sum(map(int, kibibytes)) * 1024 // 10**6


if __name__ == "__main__":
    main()
