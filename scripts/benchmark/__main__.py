"""Compares Despina with its peers, and measures the running server.

Run it from the checkout's root, on an otherwise idle machine. docs/performance.md has the method.
Results go into docs/performance.json, from which the page's tables and chart are made. They are
added to those of the same CPU, and replace those of another.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from despina.cli.commands import DEFAULT_MODEL
from scripts.benchmark import scaling, service
from scripts.benchmark.builds import BUILDS, GRANITE, SMOLLM2
from scripts.benchmark.compare import Peers, compare
from scripts.benchmark.first_start import first_start
from scripts.benchmark.kv_dtypes import kv_dtypes
from scripts.benchmark.limits import Machine
from scripts.benchmark.quality import quality
from scripts.benchmark.tables import RESULTS
from scripts.benchmark.workloads import WORKLOADS
from tests.support.server import Server

#: One stream's speed is the noisiest figure, and the quickest to take.
SOLO_ROUNDS, QUICK_SOLO_ROUNDS = 5, 3
#: The trials of a build that are not workloads.
OTHER_TRIALS = ("quality", "first start")
#: The figures that start what they need. Each takes the number of rounds.
OWN_SERVERS = {
    "warm_start": partial(service.warm_start, DEFAULT_MODEL),
    "swap": partial(service.swap, (SMOLLM2.format("1.7B"), GRANITE)),
    "bandwidth": partial(service.bandwidth, (SMOLLM2.format("360M"), GRANITE)),
    "kv_dtypes": partial(kv_dtypes, DEFAULT_MODEL),
    "replicas": partial(scaling.replicas, DEFAULT_MODEL),
    "split": partial(scaling.split, DEFAULT_MODEL),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", required=True, help="the results' label, such as 'Zen 5'")
    parser.add_argument("--llama-server", type=Path, help="compiled for this CPU")
    parser.add_argument("--ik-llama-server", type=Path, help="ik_llama.cpp's, likewise")
    modes = Peers.flash_attention
    parser.add_argument("--flash-attention", nargs="+", choices=modes, default=modes)
    parser.add_argument("--openvino-python", type=Path, help="a Python with openvino-genai")
    parser.add_argument("--gguf-dir", type=Path, help="holds SmolLM2-360M-Instruct-Q8_0.gguf etc.")
    parser.add_argument("--builds", nargs="*", choices=BUILDS, default=list(BUILDS))
    trials = [*WORKLOADS, *OTHER_TRIALS]
    parser.add_argument("--workloads", nargs="*", choices=trials, default=trials)
    figures = [*service.FIGURES, *OWN_SERVERS]
    parser.add_argument("--figures", nargs="*", choices=figures, default=figures)
    parser.add_argument("--rounds", type=int, default=3, help=f"solo has at least {SOLO_ROUNDS}")
    parser.add_argument("--quick", action="store_true", help="fewer rounds of fewer comparisons")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    if args.quick:
        args.rounds, args.figures, args.flash_attention = 1, [], ["on"]
    if args.builds and not args.gguf_dir:
        parser.error(
            "give --gguf-dir and the peers' paths, or an empty --builds to run only Despina"
        )
    return args


def record(args: argparse.Namespace, section: str, name: str, result: dict) -> None:
    print(f"{section}, {name}: {json.dumps(result)}", flush=True)
    results = json.loads(args.out.read_text()) if args.out.exists() else {}
    if results.get("cpu") != args.cpu:
        results = {"cpu": args.cpu}
    results.setdefault(section, {})[name] = result
    args.out.write_text(json.dumps(results, indent=1) + "\n")


def compare_builds(args: argparse.Namespace) -> None:
    programs = {
        "ik_llama.cpp": args.ik_llama_server,
        "llama.cpp": args.llama_server,
        "OpenVINO": args.openvino_python,
    }
    peers = Peers(args.gguf_dir, programs, tuple(args.flash_attention))
    for title in args.builds:
        build = BUILDS[title]
        for name in filter(
            args.workloads.__contains__, build.quick if args.quick else build.trials
        ):
            if name == "quality":
                result = quality(build, peers)
            elif name == "first start":
                result = first_start(build, peers, args.rounds)
            else:
                least = QUICK_SOLO_ROUNDS if args.quick else SOLO_ROUNDS
                rounds = max(args.rounds, least) if name == "solo" else args.rounds
                result = compare(build, WORKLOADS[name], peers, rounds)
            record(args, title, name, result)


def main() -> None:
    args = parse_arguments()
    rates = {name: round(rate / 1e9) for name, rate in asdict(Machine.measure()).items()}
    record(args, "service", "machine", rates)
    compare_builds(args)
    if names := [name for name in service.FIGURES if name in args.figures]:
        with Server(DEFAULT_MODEL) as server:
            figures = service.Service(server, DEFAULT_MODEL, args.rounds)
            for name in names:
                record(args, "service", name, getattr(figures, name)())
    for name, figure in OWN_SERVERS.items():
        if name in args.figures:
            record(args, "service", name, figure(args.rounds))
    if args.out == RESULTS:
        subprocess.run([sys.executable, "-m", "scripts.update_docs"], check=True)


if __name__ == "__main__":
    main()
