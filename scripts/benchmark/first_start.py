"""What it costs to bring a GGUF file: the first start, and its weights' memory and disk."""

import os
import statistics
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from despina.convert import SourceSettings, prepare
from despina.machine import cache_dir
from despina.runners.stored import weights_bytes
from despina.sources.files import files_under
from scripts.benchmark.builds import Build
from scripts.benchmark.compare import Peers, starters
from scripts.benchmark.workloads import WORKLOADS

#: A virtual machine may reuse pages that were just freed far faster than fresh ones.
_SECONDS_TO_COOL = 3


def first_start(build: Build, peers: Peers, num_rounds: int) -> dict:
    """Each contender finds the file in the page cache, as it is after a download."""
    file, rounds = build.gguf(peers.gguf_dir), defaultdict(list)
    size = len(file.read_bytes())
    cache_dir().mkdir(parents=True, exist_ok=True)
    for _ in range(num_rounds):
        with (
            TemporaryDirectory(dir=cache_dir()) as empty,
            patch.dict(os.environ, DESPINA_CACHE_DIR=empty),
        ):
            for name, settings in starters(build, WORKLOADS["solo"], peers).items():
                if name != "OpenVINO":
                    rounds[name].append(_seconds_to_enter(next(iter(settings.values()))))
            model = prepare(str(file), SourceSettings())
            memory = weights_bytes(model.manifest.graph_path(model.folder))
            disk = sum(each.stat().st_size for each in files_under(Path(empty)))
    return {
        "seconds": {name: statistics.median(seconds) for name, seconds in rounds.items()},
        "rounds": rounds,
        "memory": round(memory / size, 2),
        "disk": round(disk / size, 2),
    }


def _seconds_to_enter(starter: AbstractContextManager) -> float:
    time.sleep(_SECONDS_TO_COOL)
    began = time.monotonic()
    with starter:
        return round(time.monotonic() - began, 2)
