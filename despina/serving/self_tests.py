"""Remembers that a large model passed the self-test, which would take most of its next start."""

import hashlib
import time
from contextlib import suppress

from despina.engine.selftest import is_batch_invariant
from despina.machine import cache_dir
from despina.runners.interface import Runner

#: A quicker test is simply run again.
_LEAST_SECONDS = 0.5
_MAX_REMEMBERED = 1000


def passes_self_test(runner: Runner, vocab_size: int, context_length: int) -> bool:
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
