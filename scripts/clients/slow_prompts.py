"""Makes a server's first long prompt take as long as a large model's would, by sleeping."""

import site
import sys
import time
import venv
from functools import cache
from pathlib import Path

from despina.engine.engine import Engine
from despina.engine.scheduler import ScheduledSequence

#: Longer than the prompts of the checks at load.
_LONG_PROMPT = 256


def slow_python(folder: Path, seconds: float) -> Path:
    """This Python, in an environment of its own: Triton's takes nothing from PYTHONPATH."""
    venv.create(folder, symlinks=True)
    root, packages = str(Path(__file__).parents[2]), site.getsitepackages()[0]
    (next(folder.glob("lib/*/site-packages")) / "slow.pth").write_text(
        f"import site; site.addsitedir({packages!r})\n{root}\n"
        f"import {__name__} as slow; slow.install({seconds})\n"
    )
    return folder / "bin" / Path(sys.executable).name


@cache  # Python reads a .pth file twice.
def install(seconds: float) -> None:
    """Every token costs the same, so a retry that begins anew takes as long again."""
    run, token_seconds = Engine._run, 0.0

    def run_slowly(engine: Engine, scheduled: list[ScheduledSequence]) -> list:
        nonlocal token_seconds
        for sequence, span in scheduled:
            if not token_seconds and len(sequence.token_ids) > _LONG_PROMPT:
                token_seconds = seconds / len(sequence.token_ids)
            time.sleep(token_seconds * len(span.token_ids))
        return run(engine, scheduled)

    Engine._run = run_slowly
