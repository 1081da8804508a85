"""Counts the work units in a step of an 8B model at 8 bits, and predicts what many threads gain.

python -m scripts.benchmark.threads [--threads 64]

Work is divided as for that many threads, but one thread does it all, on the CPU clock. The model
has Llama 3.1 8B's shape and zeros for weights. Two layers run, and one stands for the other 30.
"""

import argparse
import ctypes
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from despina.convert import SourceSettings, prepare
from despina.kernels import library, schema
from despina.protocol.step import Span, StepPlan
from despina.runners.paged import runner as paged
from despina.runners.session import open_packed_session
from despina.settings import DecoderSettings
from tests.support import tiny

NUM_LAYERS, RUN_LAYERS, BLOCK_SIZE, CONTEXT = 32, 2, 16, 2048
SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "num_hidden_layers": RUN_LAYERS,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
#: Sequences, and each one's new tokens.
STEPS = {"one stream": (1, 1), "16 streams": (16, 1), "512 tokens of a prompt": (1, 512)}


class _Traced(ctypes.Structure):
    """`Phase` in kernels/src/threads.h."""

    _fields_ = (
        ("operator_name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("threads", "num_items", "start", "end")),
    )


@dataclass(frozen=True)
class Phase:
    operator: str
    #: How many threads it can occupy.
    units: int
    seconds: float
    #: Since the phase before: ONNX Runtime, its own operators, planning and Python.
    seconds_before: float

    def predict(self, threads: int) -> float:
        return self.seconds_before + self.seconds * math.ceil(self.units / threads) / self.units


def trace(runner: paged.PagedRunner, plan: StepPlan, repeats: int) -> list[Phase]:
    """The median of each phase. An empty one stands for the step's end."""
    times = []
    for _ in range(repeats):
        buffer = (_Traced * 1024)()
        library.load().despina_trace(buffer, ctypes.c_int64(len(buffer)))
        start = time.thread_time_ns()
        runner.run(plan)
        end = time.thread_time_ns()
        library.load().despina_trace(None, ctypes.c_int64(0))
        traced = [*(each for each in buffer if each.num_items), _Traced(b"", 1, 1, end, end)]
        times.append(np.diff([start, *(at for each in traced for at in (each.start, each.end))]))
    medians = np.median(times, axis=0).reshape(-1, 2) / 1e9
    return [
        Phase(each.operator_name.decode(), each.num_items if each.threads > 1 else 1, own, before)
        for each, (before, own) in zip(traced, medians, strict=True)
    ]


def report(phases: list[Phase], threads: int) -> None:
    names = [phase.operator for phase in phases]
    is_attention = [name == schema.PAGED_ATTENTION for name in names]
    first, second = np.flatnonzero(np.diff(is_attention, prepend=False))[::2]
    layer = phases[first + 1 : second + 1]
    step = phases + layer * (NUM_LAYERS - RUN_LAYERS)
    total = sum(phase.predict(1) for phase in step)
    for phase in layer:
        share = NUM_LAYERS * phase.seconds / total
        print(f"  each layer's {phase.operator:<15}{phase.units:>6} units {share:>8.2%}")
    head = phases[-2]
    print(f"  {'the head':<28}{head.units:>6} units {head.seconds / total:>8.2%}")
    serial = sum(phase.seconds_before + phase.seconds * (phase.units == 1) for phase in step)
    wide = sum(phase.seconds for phase in step if phase.units >= threads)
    gain = total / sum(phase.predict(threads) for phase in step)
    print(
        f"  {total:.3f} s on one thread: {wide / total:.2%} can occupy {threads} threads, and "
        f"{serial / total:.2%} is serial. The threads meet {sum(p.units > 1 for p in step)} times."
        f"\n  At most {gain:.1f} times as fast, if memory keeps up and meeting takes no time."
    )


_OPEN_SESSION = "despina.runners.paged.session.open_packed_session"


def write_zeros(folder: Path) -> Path:
    """A checkpoint whose weights are a sparse file."""
    config = {"model_type": "llama", **SHAPE}
    tiny.write_checkpoint(folder, config, {}, tiny.byte_level_tokenizer(), tiny.CHATML)
    header, size = {}, 0
    for name, shape in tiny.llama_shapes(config).items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return folder


def plan_step(num_sequences: int, num_tokens: int) -> StepPlan:
    tables = np.arange(num_sequences * CONTEXT // BLOCK_SIZE).reshape(num_sequences, -1).tolist()
    return StepPlan([Span([1] * num_tokens, CONTEXT - num_tokens, [each], 1) for each in tables])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=64)
    args = parser.parse_args()
    settings = DecoderSettings(threads=args.threads, packed_cache_size=0)
    with TemporaryDirectory() as folder, patch.dict("os.environ", DESPINA_CACHE_DIR=folder):
        checkpoint = write_zeros(Path(folder, "zeros"))
        model = prepare(str(checkpoint), SourceSettings(quantization="int8"))
        with patch(_OPEN_SESSION, lambda *a: open_packed_session(*a[:2], 1)):
            runner = paged.PagedRunner(model.manifest.graph_path(model.folder), settings, CONTEXT)
        for name, (num_sequences, num_tokens) in STEPS.items():
            # Untouched pages would all be read from one page of zeros.
            runner.kv.pools[0][: num_sequences * CONTEXT // BLOCK_SIZE] = 0
            print(f"{name}, at a context of {CONTEXT}:")
            repeats = 21 if num_tokens == 1 else 5
            report(trace(runner, plan_step(num_sequences, num_tokens), repeats), args.threads)


if __name__ == "__main__":
    main()
