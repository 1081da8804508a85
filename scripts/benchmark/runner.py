"""Times the paged runner alone: no sampling, Triton or gateway.

python -m scripts.benchmark.runner [MODEL] [--quantization int4] [--kv-cache-dtype int8]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from despina.convert import prepare
from despina.machine import available_cpus
from despina.protocol.step import Runner, Span, StepPlan
from despina.runners import open_runner
from despina.runners.memory import reserve
from despina.settings import DecoderSettings
from despina.sources.settings import SourceSettings

PREFILL_CHUNK = 512
LONGEST = 2048


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` read from a buffer far larger than any cache."""
    buffer = reserve(2**30).view(np.int32)
    buffer.fill(1)
    parts = np.array_split(buffer, threads)
    with ThreadPoolExecutor(threads) as pool:
        return buffer.nbytes / median_seconds(lambda: list(pool.map(np.max, parts)), 9)


def block_table(runner: Runner, stream: int) -> list[int]:
    size = LONGEST // runner.info.block_size
    return list(range(stream * size, (stream + 1) * size))


def prefill(runner: Runner, length: int) -> None:
    token_ids = np.random.default_rng(0).integers(runner.info.num_logits, size=length).tolist()
    for start in range(0, length, PREFILL_CHUNK):
        chunk, is_last = token_ids[start : start + PREFILL_CHUNK], start + PREFILL_CHUNK >= length
        runner.run(StepPlan([Span(chunk, start, block_table(runner, 0), int(is_last))]))


def decode_rate(runner: Runner, streams: int, context: int) -> float:
    """Each stream reads its own copy of the KV that the last prefill left."""
    tables = [block_table(runner, stream) for stream in range(streams)]
    used = tables[0][: context // runner.info.block_size + 1]
    for table in tables[1:]:
        for source, target in zip(used, table, strict=False):
            runner.copy_block(source, target)
    plan = StepPlan([Span([stream], context, table, 1) for stream, table in enumerate(tables)])
    return streams / median_seconds(lambda: runner.run(plan), 21)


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
    print(f"memory bandwidth: {memory_bandwidth(args.threads) / 1e9:.1f} GB/s")
    start = time.perf_counter()
    runner = open_runner(model.folder, model.manifest, settings)
    print(f"load: {time.perf_counter() - start:.2f} s")
    for length in (256, 2000):
        seconds = median_seconds(lambda length=length: prefill(runner, length), 3)
        print(f"prefill of {length} tokens: {length / seconds:.0f} tokens/s")
    for streams, context in (1, 96), (1, 2000), (16, 290), (16, 1000):
        rate = decode_rate(runner, streams, context)
        print(f"decode of {streams} at a context of {context}: {rate:.0f} tokens/s")


if __name__ == "__main__":
    main()
