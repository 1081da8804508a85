"""Embeds passages of mixed length with Despina, sentence-transformers and plain ONNX Runtime.

    python -m scripts.benchmark.embedding PYTHON

PYTHON is an interpreter that has sentence-transformers. Despina runs at 8 bits, and is timed at
an HTTP client. The others are timed in their own processes, with the passages sorted by length and
at the best of a few batch sizes. All three tokenize, and take turns. The cosines are with PyTorch.
"""

import argparse
import base64
import json
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from huggingface_hub import hf_hub_download

from despina.machine import available_cpus
from despina.text.tokenizer import Tokenizer
from tests.support.server import Server

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH_SIZES = (1, 8, 32)

Embed = Callable[[list[str]], np.ndarray]

_WORKER = """
import base64, json, sys
from sentence_transformers import SentenceTransformer

model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    texts, batch_size = json.loads(line)
    print(base64.b64encode(model.encode(texts, batch_size=batch_size)).decode(), flush=True)
"""


def passages(count: int) -> list[str]:
    """From 8 words to 160, all lengths alike, out of the text that 4-bit weights are fitted to."""
    words = files("despina.models.quantization").joinpath("calibration.txt").read_text().split()
    rng = random.Random(0)
    spans = [(rng.randrange(len(words) - 160), rng.randint(8, 160)) for _ in range(count)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def _floats(encoded: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(encoded), np.float32)


@contextmanager
def despina() -> Iterator[Embed]:
    def embed(texts: list[str]) -> np.ndarray:
        fields = {"encoding_format": "base64", "truncate_prompt_tokens": MAX_TOKENS}
        _, reply = server.post("/v1/embeddings", input=texts, **fields)
        return np.stack([_floats(item["embedding"]) for item in reply["data"]])

    with Server(MODEL, "--quantization", "int8") as server:
        yield embed


@contextmanager
def sentence_transformers(python: str) -> Iterator[Callable[..., np.ndarray]]:
    def embed(texts: list[str], batch_size: int) -> np.ndarray:
        print(json.dumps([texts, batch_size]), file=worker.stdin, flush=True)
        return _floats(worker.stdout.readline()).reshape(len(texts), -1)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-c", _WORKER, MODEL], **pipes) as worker:
        yield embed


def plain_onnx_runtime() -> Callable[..., np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = available_cpus()  # Its own count ignores a container's limits.
    session = onnxruntime.InferenceSession(hf_hub_download(EXPORT, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.load(Path(hf_hub_download(EXPORT, "tokenizer.json")).parent)

    def embed(texts: list[str], batch_size: int) -> np.ndarray:
        rows = [ids[:-1][: MAX_TOKENS - 1] + ids[-1:] for ids in map(tokenizer.encode, texts)]
        order, vectors = np.argsort(list(map(len, rows))), {}
        for start in range(0, len(rows), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(rows[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(rows[index])] = rows[index]
            mask = np.sign(ids)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            tokens = session.run(None, feeds)[0]
            sums = (mask[:, None].astype(np.float32) @ tokens)[:, 0]
            vectors |= zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True)
        return np.stack([vectors[index] for index in range(len(rows))])

    return embed


def _cpu_seconds() -> float:
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in everyone)


def timed(embed: Embed, texts: list[str]) -> tuple[float, float, np.ndarray]:
    """Seconds, seconds of CPU, and the vectors."""
    time.sleep(0.5)  # The last contender's threads may still be spinning.
    cpu, start = _cpu_seconds(), time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - start, _cpu_seconds() - cpu, vectors


def tuned(embed: Callable[..., np.ndarray], texts: list[str]) -> partial[np.ndarray]:
    """Tries runs of passages of like length, which pad as little as the whole set does."""
    by_length = sorted(texts, key=len)
    sample = [text for at in range(0, len(texts), 32 * 6) for text in by_length[at : at + 32]]
    embed(sample[:8], batch_size=8)
    choices = [partial(embed, batch_size=size) for size in BATCH_SIZES]
    return min(choices, key=lambda choice: timed(choice, sample)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = passages(options.passages)
    with ExitStack() as stack:
        contenders = {"Despina, int8": stack.enter_context(despina())}
        contenders["Despina, int8"](texts[:32])
        peers = {
            "sentence-transformers on PyTorch": stack.enter_context(
                sentence_transformers(options.python)
            ),
            "ONNX Runtime, float32": plain_onnx_runtime(),
        }
        for name, embed in peers.items():
            best = tuned(embed, texts)
            contenders[f"{name}, batches of {best.keywords['batch_size']}"] = best
        rounds = [
            [timed(embed, texts) for embed in contenders.values()] for _ in range(options.rounds)
        ]

    print("| contender | passages a second | Despina's lead | CPU seconds | least cosine |")
    print("| --- | --- | --- | --- | --- |")
    ours, expected = statistics.median(each[0][0] for each in rounds), rounds[0][1][2]
    for name, results in zip(contenders, zip(*rounds, strict=True), strict=True):
        seconds, cpu = (statistics.median(result[i] for result in results) for i in (0, 1))
        rate, cosine = len(texts) / seconds, (results[0][2] * expected).sum(axis=1).min()
        print(f"| {name} | {rate:.0f} | {seconds / ours:.2f} | {cpu:.1f} | {cosine:.5f} |")


if __name__ == "__main__":
    main()
