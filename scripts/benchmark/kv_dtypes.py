"""What each KV dtype costs in memory, speed and quality."""

import statistics

from despina.convert import SourceSettings, prepare
from despina.runners import open_runner
from despina.settings import DecoderSettings
from scripts.benchmark.quantization import HELD_OUT, unquantized
from scripts.benchmark.runner import decode_rate
from tests.support.forward import Forward, mean_kl

DTYPES = ("float32", "float16", "int8", "fp8_e4m3", "fp8_e5m2")
_STREAMS, _CONTEXT = 16, 1000


def kv_dtypes(model: str, rounds: int) -> dict:
    """Speed is the bare runner's, with 8-bit weights. KL is the pool's alone, with float32 ones."""
    quantized = prepare(model, SourceSettings())
    runners, rates = {}, {dtype: [] for dtype in DTYPES}
    for dtype in DTYPES:
        settings = DecoderSettings(kv_cache_dtype=dtype, kv_cache_memory_bytes=2**32)
        runners[dtype] = open_runner(quantized.folder, quantized.manifest, settings)
    for _ in range(rounds):
        for dtype, runner in runners.items():
            rates[dtype].append(decode_rate(runner, _STREAMS, _CONTEXT))

    original, token_ids, exact = unquantized(model, HELD_OUT)
    return {
        dtype: {
            "KiB a token": runner.kv.layout.block_bytes / runner.kv.layout.block_size / 1024,
            "tokens a second": round(statistics.median(rates[dtype]), 1),
            "mean KL": round(
                mean_kl(exact, Forward(original, kv_cache_dtype=dtype).logprobs(token_ids)), 6
            ),
        }
        for dtype, runner in runners.items()
    }
