"""Decides at load how the same-answer promise is kept."""

import hashlib
import logging
import time
from contextlib import suppress

from despina.engine.selftest import is_batch_invariant, is_repeatable
from despina.errors import SetupError
from despina.formats.manifest import Manifest
from despina.machine import cache_dir
from despina.runners.interface import Runner

logger = logging.getLogger(__name__)

#: A quicker test is simply run again.
_LEAST_SECONDS = 0.5
_MAX_REMEMBERED = 1000


def needs_isolation(runner: Runner, manifest: Manifest, vocab_size: int) -> bool:
    """Whether each sequence must run alone. Raises if even that would not keep the promise."""
    info = runner.info
    # One prompt proves too little about a graph that was not built for it.
    if info.has_fixed_order and passes_self_test(runner, vocab_size, manifest.context_length):
        return False
    # Recurrent state is not kept within a span, and a pipeline's steps are not run one by one.
    can_isolate = not (runner.kv.layout.is_recurrent or info.stage_layers)
    if not (can_isolate and (info.is_remote or is_repeatable(runner))):
        raise SetupError(
            f"{manifest.model_id} gives different logits for the same prompt on this machine, so "
            "its answers would vary. To serve it all the same, add --no-batch-invariant."
        )
    logger.info(
        "%s runs each sequence alone, since a batch could change its answers. "
        "--no-batch-invariant is faster under load.",
        manifest.model_id,
    )
    return True


def passes_self_test(runner: Runner, vocab_size: int, context_length: int) -> bool:
    """A large model's pass is remembered, since the test would take most of its next start."""
    if (setup := runner.describe_setup()) is None:
        return is_batch_invariant(runner, vocab_size, context_length)
    note = cache_dir() / "self-tests" / hashlib.sha256(setup.encode()).hexdigest()
    with suppress(OSError):
        if note.exists():
            return True
    began = time.monotonic()
    has_passed = is_batch_invariant(runner, vocab_size, context_length)
    if has_passed and time.monotonic() - began >= _LEAST_SECONDS:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
            notes = sorted(note.parent.iterdir(), key=lambda each: each.stat().st_mtime_ns)
            for old in notes[:-_MAX_REMEMBERED]:
                old.unlink()
    return has_passed
