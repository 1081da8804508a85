"""Times the paged runner alone: no sampling, Triton or gateway.

python -m scripts.benchmark.runner [MODEL] [--quantization int4] [--kv-cache-dtype int8]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from despina.convert import prepare
from despina.kv_cache.manager import KvCacheManager
from despina.kv_cache.prefix_index import Block
from despina.kv_cache.sequence import CachedSequence
from despina.machine import available_cpus
from despina.protocol.step import NO_BLOCK, StepPlan
from despina.runners import open_runner
from despina.runners.direct import DirectBatch, run_sequence
from despina.runners.interface import Runner
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings
from scripts.benchmark.limits import Limit, Machine


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def prefill(runner: Runner, length: int) -> None:
    run_sequence(runner, _prompt(runner, length), num_outputs=1)


def decode_rate(runner: Runner, streams: int, context: int) -> float:
    """Each stream reads its own copy of one prompt's KV."""
    batch = DirectBatch(runner)
    batch.run([_prompt(runner, context)])
    kv_cache, [first] = batch.kv_cache, batch.sequences
    spans = []
    for stream in range(streams):
        sequence = CachedSequence(first.request, [*first.token_ids, stream])
        kv_cache.share(first, sequence)
        kv_cache.grow(sequence, context + 1)
        span = kv_cache.prepare(sequence, [stream], num_outputs=1)
        spans.append(replace(span, block_tables=_copied(kv_cache, span.block_tables)))
    return streams / median_seconds(lambda: runner.run(StepPlan(spans)), 21)


def _copied(kv_cache: KvCacheManager, tables: list[list[int]]) -> list[list[int]]:
    def copy(block: Block) -> int:
        return (
            NO_BLOCK if block.id == NO_BLOCK else kv_cache.pool.copy(kv_cache.pool.hold(block)).id
        )

    # A recurrent group comes last, and its table has more than blocks.
    count = len(tables) - kv_cache.layout.is_recurrent
    copies = [[copy(Block(group, id)) for id in tables[group]] for group in range(count)]
    return copies + tables[count:]


def _prompt(runner: Runner, length: int) -> list[int]:
    return np.random.default_rng(0).integers(runner.info.num_logits, size=length).tolist()


def _rate(num_tokens: int, seconds: float, least_seconds: float) -> str:
    return f"{num_tokens / seconds:.0f} tokens/s, {least_seconds / seconds:.0%} of the limit"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--threads", type=int, default=available_cpus())
    args = parser.parse_args()
    model = prepare(args.model, SourceSettings(quantization=args.quantization))
    settings = DecoderSettings(
        threads=args.threads, kv_cache_dtype=args.kv_cache_dtype, kv_cache_memory_bytes=2**36
    )
    limit = Limit(model.manifest.graph_path(model.folder), Machine.measure())
    start = time.perf_counter()
    runner = open_runner(model.folder, model.manifest, settings)
    print(f"load: {time.perf_counter() - start:.2f} s")
    for length in (256, 2000):
        seconds = median_seconds(lambda length=length: prefill(runner, length), 3)
        print(f"prefill of {length} tokens: {_rate(length, seconds, limit.seconds(length, 1))}")
    for streams, context in (1, 96), (1, 2000), (16, 290), (16, 1000):
        seconds = streams / decode_rate(runner, streams, context)
        rate = _rate(streams, seconds, limit.seconds(streams, streams, context))
        print(f"decode of {streams} at a context of {context}: {rate}")


if __name__ == "__main__":
    main()
