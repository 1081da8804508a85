"""Runs an imported graph before it is served, and a rewritten one against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from onnx import AttributeProto, ModelProto

from despina.convert.imported.files import load_graph
from despina.convert.imported.rewrite import NotRewritable
from despina.errors import SetupError
from despina.runners.direct import DirectBatch
from despina.runners.interface import Runner, RunnerInfo
from despina.runners.paged import PagedRunner
from despina.runners.stock.abilities import agree, trial_token_ids
from despina.runners.stock.local import LocalGraph
from despina.runners.stock.past import trial_pool
from despina.runners.stock.runner import StockRunner
from despina.runners.stock.signature import Array, RunnableGraph, Signature
from despina.settings import DecoderSettings

_BLOCK_SIZE = 16
_NUM_BLOCKS = 3
_MAX_RUN_BYTES = 2**28
_FLOAT32_LEVEL = 1
#: As fractions of the logits' spread. Rounded activations put SmolLM2-135M near 0.1.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 0.005, 0.4


def open_trial(graph: RunnableGraph, signature: Signature, num_tokens: int) -> StockRunner:
    info = RunnerInfo("stock", signature.num_logits, None, "float32")
    pool = trial_pool(signature.past, -(-num_tokens // _BLOCK_SIZE), _BLOCK_SIZE)
    return StockRunner(graph, signature, info, pool, _MAX_RUN_BYTES)


def trial_logits(name: str, graph: Path, signature: Signature) -> Array:
    """The logits after two short prompts, and after one more token of each."""
    runner = open_trial(LocalGraph(graph, threads=None), signature, _NUM_BLOCKS * _BLOCK_SIZE)
    with explained_run_errors(name):
        return _run_trial(runner)


@contextmanager
def explained_run_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (NotRewritable, SetupError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        raise SetupError(
            f"ONNX Runtime cannot run {name} on a CPU: {error} Choose a build for CPUs, or export "
            "the model again with --task text-generation-with-past."
        ) from error


def check_rewrite(original: Path, packed: Path, signature: Signature, logits: Array) -> None:
    """Raises NotRewritable unless the packed graph gives the original's trial `logits`.

    Where activations are rounded to 8 bits, the least change in a sum flips some roundings, and
    that noise could hide a small fault. So such graphs are also compared without the rounding.
    """
    if not _rounding_attributes(load_graph(original)):
        _compare(packed, logits, _EXACT_TOLERANCE)
        return
    _compare(packed, logits, _ROUNDED_TOLERANCE)
    with _unrounded(original) as exact_original, _unrounded(packed) as exact_packed:
        expected = trial_logits(str(original), exact_original, signature)
        _compare(exact_packed, expected, _EXACT_TOLERANCE)


def _compare(packed: Path, expected: Array, tolerance: float) -> None:
    settings = DecoderSettings(
        kv_cache_dtype="float32", block_size=_BLOCK_SIZE, packed_cache_size=0
    )
    try:
        found = _run_trial(PagedRunner(packed, settings, _NUM_BLOCKS * _BLOCK_SIZE))
    except Exception as error:
        raise NotRewritable(f"its rewritten graph does not run ({error})") from error
    if not agree(found, expected, tolerance):
        raise NotRewritable("its rewritten graph gives different logits")


def _rounding_attributes(model: ModelProto) -> list[AttributeProto]:
    found = (attribute for node in model.graph.node for attribute in node.attribute)
    return [each for each in found if each.name == "accuracy_level" and each.i > _FLOAT32_LEVEL]


@contextmanager
def _unrounded(graph: Path) -> Iterator[Path]:
    """A copy of the graph with float32 activations, beside it so that it finds the same data."""
    model = load_graph(graph)
    for attribute in _rounding_attributes(model):
        attribute.i = _FLOAT32_LEVEL
    with NamedTemporaryFile(dir=graph.parent, suffix=".onnx") as file:
        file.write(model.SerializeToString())
        file.flush()
        yield Path(file.name)


def _run_trial(runner: Runner) -> Array:
    token_ids = trial_token_ids(runner.info.num_logits, 32)
    long, short = token_ids[:22].tolist(), token_ids[22:].tolist()
    batch = DirectBatch(runner)
    steps = ([long[:-1], short[:-1]], [long[-1:], short[-1:]])
    return np.concatenate([batch.run(step).logits for step in steps])
