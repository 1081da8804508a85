"""Times greedy replies with drafts and without, in turns, and checks that they are the same.

    python -m scripts.benchmark.drafts [FIGURE ...] [--rounds N] [--folder DIR]

`head` is simulated. Its model has Qwen3.5-4B's shape and random weights, in a Q4_0 file that is
kept in the folder. The head runs as ever, and this script then makes 75% of its guesses right.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from despina.convert import SourceSettings, prepare
from despina.engine.draft_head import HeadDrafter
from despina.engine.request import Drafter, Guess, Offer, Sequence
from despina.machine import cache_dir
from despina.protocol.calls import GenerationRequest
from despina.runners.interface import DraftingRunner
from despina.serving.model import open_model
from despina.serving.service import DecoderService
from despina.settings import DecoderSettings
from scripts.benchmark.builds import SMOLLM2
from scripts.benchmark.service import FREE_QUESTIONS, medians
from tests.support.in_process import Pending
from tests.support.server import Server

QUESTIONS = (
    *FREE_QUESTIONS,
    "Write a Python function that merges two sorted lists, and explain it.",
)
NUM_TOKENS = 128
ACCEPTANCE = 0.75

VOCAB_SIZE, WIDTH, INNER_WIDTH, NUM_LAYERS = 248320, 2560, 9216, 32
KEYS = {
    "block_count": NUM_LAYERS + 1,
    "nextn_predict_layers": 1,
    "context_length": 4096,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER_WIDTH,
    "attention.head_count": 16,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "rope.dimension_count": 64,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
#: Each tensor's shape.
MLP = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,), "ffn_down": (WIDTH, INNER_WIDTH)}
MLP |= dict.fromkeys(("ffn_gate", "ffn_up"), (INNER_WIDTH, WIDTH))
ATTENTION = {"attn_q": (8192, WIDTH), "attn_k": (1024, WIDTH), "attn_v": (1024, WIDTH)}
ATTENTION |= {"attn_output": (WIDTH, 4096), "attn_q_norm": (256,), "attn_k_norm": (256,)}
DELTA = {"attn_qkv": (8192, WIDTH), "attn_gate": (4096, WIDTH), "ssm_out": (WIDTH, 4096)}
DELTA |= {"ssm_alpha": (32, WIDTH), "ssm_beta": (32, WIDTH), "ssm_conv1d": (8192, 4)}
DELTA |= {"ssm_norm": (128,), "ssm_a": (32,), "ssm_dt": (32,)}
HEAD = {f"nextn.{name}": (WIDTH,) for name in ("enorm", "hnorm", "shared_head_norm")}
HEAD |= {"nextn.eh_proj": (WIDTH, 2 * WIDTH)}


def compare(answer: Callable[[bool], list[Any]], num_tokens: int, rounds: int) -> dict:
    def once() -> dict:
        rates, answers = [], []
        for has_drafts in (False, True):
            began_at = time.perf_counter()
            answers.append(answer(has_drafts))
            rates.append(num_tokens / (time.perf_counter() - began_at))
        if answers[0] != answers[1]:
            raise SystemExit(f"Drafts changed an answer: {answers}")
        return {"without, tokens/s": rates[0], "with": rates[1], "ratio": rates[1] / rates[0]}

    return medians(once, rounds)


def draft_model(quantization: str, streams: int, args: argparse.Namespace) -> dict:
    """Chats are timed whole, with their prompts, which no cache has seen."""
    options = ("--quantization", quantization, "--spec-model", SMOLLM2.format("135M"))
    with Server(SMOLLM2.format("1.7B"), *options) as server, ThreadPoolExecutor(streams) as pool:

        def ask(has_drafts: bool, question: str) -> str:
            _, reply = server.post(
                "/v1/chat/completions",
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=NUM_TOKENS,
                min_tokens=NUM_TOKENS,
                cache_salt=str(random.random()),
                force_disable_sp_run=not has_drafts,
            )
            return str(reply["choices"][0]["message"]["content"])

        def answer(has_drafts: bool) -> list[str]:
            return list(pool.map(partial(ask, has_drafts), QUESTIONS))

        return compare(answer, len(QUESTIONS) * NUM_TOKENS, args.rounds)


def write_random_gguf(path: Path) -> None:
    """The table has 8 bits and the layers 4, and the codes are random bytes."""
    shapes = {"token_embd": (VOCAB_SIZE, WIDTH), "output_norm": (WIDTH,)}
    for index in range(NUM_LAYERS + 1):
        mixer = ATTENTION | HEAD if index == NUM_LAYERS else ATTENTION if index % 4 == 3 else DELTA
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (mixer | MLP).items()}
    writer, rng = gguf.GGUFWriter(path, "qwen35"), np.random.default_rng(0)
    for key, value in KEYS.items():
        writer.add_uint32(f"qwen35.{key}", value)
    made = {}  # Layers may as well be alike.
    for name, shape in shapes.items():
        suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.split(".")[-1], ".weight")
        if len(shape) == 1 or shape[-1] % 32:
            writer.add_tensor(name + suffix, np.full(shape, 1 if suffix else -1, np.float32))
            continue
        kind = gguf.GGMLQuantizationType["Q8_0" if name == "token_embd" else "Q4_0"]
        if shape not in made:
            size = gguf.GGML_QUANT_SIZES[kind][1]
            blocks = rng.integers(1, 256, (shape[0], shape[1] // 32, size), np.uint8)
            scale = np.array([shape[1] ** -0.5 / (5 if size < 32 else 74)], np.float16)
            blocks[..., :2] = scale.view(np.uint8)
            made[shape] = blocks.reshape(shape[0], -1)
        writer.add_tensor(name + suffix, made[shape], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@dataclass(eq=False)
class Simulated:
    """Runs a drafter, and puts the known reply in the place of its guesses, with mistakes."""

    drafter: Drafter
    reply: list[int]

    def propose(self, sequences: list[Sequence], offer: Offer) -> None:
        self.drafter.propose(sequences, lambda made: offer({s: self._guess(s) for s in made}))

    def _guess(self, sequence: Sequence) -> Guess:
        position = len(sequence.output_ids) + len(sequence.draft_ids)
        # Each run of 16 positions has its share of mistakes, at places of its own.
        draws = random.Random(position // 16).sample(range(16), 16)
        return Guess(self.reply[position] ^ (draws[position % 16] >= 16 * ACCEPTANCE))


def head(args: argparse.Namespace) -> dict:
    """The reply keeps to the first fifth of the vocabulary, as English mostly does."""
    if not (file := args.folder / "qwen3.5-4b-shape-Q4_0.gguf").exists():
        write_random_gguf(unfinished := file.with_suffix(".partial"))
        unfinished.rename(file)
    folder = prepare(str(file), SourceSettings(tokenizer=SMOLLM2.format("135M"))).folder
    settings = DecoderSettings(kv_cache_memory_bytes=2**30)
    plain = DecoderService(open_model(folder, settings.model_copy(update={"spec_method": "none"})))
    model, reply = open_model(folder, settings), list[int]()
    drafter = HeadDrafter(cast(DraftingRunner, model.runner), model.engine.kv_cache, VOCAB_SIZE)
    drafting = DecoderService(replace(model, drafter=Simulated(drafter, reply)))

    def answer(has_drafts: bool) -> list[int]:
        options = {"temperature": 0, "max_tokens": NUM_TOKENS, "ignore_eos": True, "logprobs": 0}
        options |= {"sp_input_lookup": False, "cache_salt": str(random.random())}
        request = GenerationRequest.model_validate({"prompt": "Hello", "options": options})
        (drafting if has_drafts else plain).generate(pending := Pending(), "", request)
        reply[:] = [token.token_id for token in pending.result()[0][0]]
        return reply.copy()

    try:
        answer(False)  # It brings the weights into memory.
        return compare(answer, NUM_TOKENS, args.rounds)
    finally:
        plain.close()
        drafting.close()


FIGURES = {
    "one-stream": partial(draft_model, "int4", 1),
    "four-streams": partial(draft_model, "int8", 4),
    "head": head,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", nargs="*", help=f"of {', '.join(FIGURES)}. Default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=cache_dir())
    args = parser.parse_args()
    for name in args.figures or FIGURES:
        label = "head (simulated)" if name == "head" else name
        print(f"{label}: {json.dumps(FIGURES[name](args))}", flush=True)


if __name__ == "__main__":
    main()
