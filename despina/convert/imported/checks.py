"""Runs an imported graph before it is served, and a rewritten one against it."""

from pathlib import Path

import numpy as np

from despina.contract.errors import SetupError
from despina.contract.settings import DecoderSettings
from despina.contract.step import Runner, RunnerInfo, Span, StepPlan
from despina.convert.imported.rewrite import NotRewritable
from despina.runners.paged import PagedRunner
from despina.runners.stock.abilities import agree, trial_token_ids
from despina.runners.stock.local import LocalGraph
from despina.runners.stock.runner import StockRunner
from despina.runners.stock.signature import Array, Signature

_BLOCK_SIZE = 16
_NUM_BLOCKS = 3
_MAX_RUN_BYTES = 2**28


def trial_logits(name: str, graph: Path, signature: Signature) -> Array:
    """The logits after two short prompts, and after one more token of each."""
    info = RunnerInfo("stock", signature.num_logits, None, _BLOCK_SIZE, _NUM_BLOCKS, 0, "float32")
    runner = StockRunner(LocalGraph(graph, threads=None), signature, info, _MAX_RUN_BYTES)
    try:
        return _run_trial(runner)
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise SetupError(
            f"ONNX Runtime cannot run {name} on a CPU: {error} Choose a build for CPUs, or export "
            "the model again with --task text-generation-with-past."
        ) from error


def check_rewrite(graph: Path, signature: Signature, expected: Array) -> None:
    """Raises NotRewritable unless the packed graph gives the same trial logits."""
    settings = DecoderSettings(kv_cache_dtype="float32", block_size=_BLOCK_SIZE)
    try:
        found = _run_trial(PagedRunner(graph, settings, _NUM_BLOCKS * _BLOCK_SIZE))
    except Exception as error:
        raise NotRewritable(f"its rewritten graph does not run ({error})") from error
    if not agree(found, expected):
        raise NotRewritable("its rewritten graph gives different logits")


def _run_trial(runner: Runner) -> Array:
    token_ids = trial_token_ids(runner.info.num_logits, 32)
    long, short = token_ids[:22].tolist(), token_ids[22:].tolist()
    prompts = [Span(long[:-1], 0, [2, 0], 1), Span(short[:-1], 0, [1], 1)]
    decodes = [Span(long[-1:], len(long) - 1, [2, 0], 1), Span(short[-1:], len(short) - 1, [1], 1)]
    return np.concatenate([runner.run(StepPlan(spans)).logits for spans in (prompts, decodes)])
