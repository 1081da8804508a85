"""What it costs to bring a GGUF file: the first start, and its weights' memory and disk."""

import os
import time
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


def first_start(build: Build, peers: Peers) -> dict:
    """Each contender finds the file in the page cache, as it is after a download."""
    file, seconds = build.gguf(peers.gguf_dir), {}
    size = len(file.read_bytes())
    cache_dir().mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=cache_dir()) as empty,
        patch.dict(os.environ, DESPINA_CACHE_DIR=empty),
    ):
        field = starters(build, WORKLOADS["solo"], peers)
        for name in field.keys() - {"OpenVINO"}:
            began = time.monotonic()
            with next(iter(field[name].values())):
                seconds[name] = round(time.monotonic() - began, 1)
        model = prepare(str(file), SourceSettings())
        memory = weights_bytes(model.manifest.graph_path(model.folder))
        disk = sum(each.stat().st_size for each in files_under(Path(empty)))
    return {"seconds": seconds, "memory": round(memory / size, 2), "disk": round(disk / size, 2)}
