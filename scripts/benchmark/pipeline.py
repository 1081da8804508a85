"""Two pipeline stages of one core each, against one process on one core.

    .venv/bin/python -m scripts.benchmark.pipeline [MODEL] [--rounds 3]

With `--rounds 0` it reports only each stage's weights. As root, with vde-switch and vde-wirefilter
installed, it also times a lone stream with the stages in two network namespaces, 1 ms apart.
"""

import argparse
import json
import os
import re
import secrets
from contextlib import ExitStack

from despina.cli.commands import DEFAULT_MODEL
from despina.clients.bench.settings import BenchSettings
from despina.convert import SourceSettings, prepare
from despina.runners.paged.layers import Layers
from despina.runners.stored import read_graph
from scripts.benchmark.contenders import run_load
from scripts.benchmark.service import medians
from scripts.benchmark.workloads import WORKLOADS, Workload
from tests.support.network import Network, can_add_delay
from tests.support.server import Server

_NAME = "measured"
_LONE = Workload(1, ((32, 64),))
_WORKLOADS = {
    "crowd": WORKLOADS["crowd"],
    "32 streams with short prompts": Workload(32, ((32, 64),)),
    "16 streams with short prompts": Workload(16, ((32, 64),)),
    "one stream": _LONE,
    "first token": WORKLOADS["first token"],
}
_DELAY_MS = 1


def pipeline(model: str, rounds: int) -> dict:
    """Tokens a second. Two stages share their cores with the gateway, Triton and the client."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    shared = (model, "--served-model-name", _NAME, "--threads", 1)
    with (
        Server(*shared, "--cpus", first) as whole,
        Server(*shared, "--cpus", f"{first},{second}", "--pipeline-parallel-size", 2) as staged,
    ):
        results = {"weights": _weights(model, whole, staged)}
        for name, workload in _WORKLOADS.items() if rounds else ():
            results[name] = _compare(workload, whole.url, staged.url, rounds)
    if rounds and can_add_delay():
        results[f"one stream, {_DELAY_MS} ms each way"] = _apart(shared, first, second, rounds)
    return results


def _score(workload: Workload, url: str) -> float:
    [(added, asked)] = workload.turns
    sizes = {"streams": workload.streams, "input_tokens": added, "output_tokens": asked}
    return workload.score([run_load(BenchSettings(url=url, warmup=False, **sizes))])


def _compare(workload: Workload, whole_url: str, staged_url: str, rounds: int) -> dict:
    def once() -> dict:
        one, two = _score(workload, whole_url), _score(workload, staged_url)
        return {"one core": one, "two stages": two, "ratio": two / one}

    return medians(once, rounds)


def _weights(model: str, whole: Server, staged: Server) -> dict:
    """Each stage's share by the graph, and what its process has resident after a request."""
    prepared = prepare(model, SourceSettings())
    layers = Layers(read_graph(prepared.manifest.graph_path(prepared.folder)).graph)
    sizes, num_later = layers.weight_bytes(), int(re.search(r"\+ (\d+) layers", staged.log)[1])
    later = sum(sizes[layer] for layer in range(layers.count - num_later, layers.count))
    for server in (whole, staged):
        _score(Workload(1, ((8, 2),)), server.url)
    stubs = {
        "one process": whole.stub(_NAME),
        "stage 0": staged.stub(_NAME),
        "stage 1": staged.stub(f"{_NAME}_stage1"),
    }
    return {
        "stage 0, percent": 100 * (1 - later / sizes.total()),
        "stage 1, percent": 100 * later / sizes.total(),
        **{f"{name}, resident MB": stub.memory_info().rss / 1e6 for name, stub in stubs.items()},
    }


def _apart(shared: tuple, first: int, second: int, rounds: int) -> dict:
    with Network() as network, ExitStack() as cleanup:
        far, offline = network.add_host(_DELAY_MS), {"HF_HUB_OFFLINE": "1"}
        flags = (*shared, "-pp", 2, "--nnodes", 2, "--master-addr", network.address)
        flags += ("--pipeline-secret", secrets.token_hex(16))
        later = ("--headless", "--node-rank", 1, "--triton-host", far.address, "--cpus", second)
        cleanup.enter_context(Server(*flags, *later, env=offline, wrapper=far.wrapper))
        url = cleanup.enter_context(Server(*flags, "--cpus", first, env=offline)).url
        return medians(lambda: {"two stages": _score(_LONE, url)}, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(json.dumps(pipeline(arguments.model, arguments.rounds), indent=1))
