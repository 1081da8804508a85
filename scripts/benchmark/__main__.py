"""Compares Despina with its peers, and measures the running server.

Run it from the checkout's root, on an otherwise idle machine. docs/performance.md has the method.
Results are merged into docs/performance.json, from which the page's tables and chart are made.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from despina.cli.commands import DEFAULT_MODEL
from scripts.benchmark import scaling, service
from scripts.benchmark.compare import Peers, compare
from scripts.benchmark.kv_dtypes import kv_dtypes
from scripts.benchmark.quality import quality
from scripts.benchmark.tables import HYBRID, MIXTURE, RESULTS
from scripts.benchmark.workloads import WORKLOADS
from tests.support.server import Server

MODELS = "HuggingFaceTB/SmolLM2-{}-Instruct"
#: scripts/benchmark/random_hybrid.py makes this folder, beside the GGUF files.
RANDOM_HYBRID = "qwen3_5-0.8B-random"
BUILDS = {
    "360M, 8 bits": (MODELS.format("360M"), 8),
    "360M, 4 bits": (MODELS.format("360M"), 4),
    "1.7B, 8 bits": (MODELS.format("1.7B"), 8),
    MIXTURE: ("ibm-granite/granite-3.1-1b-a400m-instruct", 8),
    HYBRID: (RANDOM_HYBRID, 8),
}
#: The figures that start what they need. Each takes the number of rounds.
OWN_SERVERS = {
    "warm_start": partial(service.warm_start, DEFAULT_MODEL),
    "draft_model": partial(service.draft_model, MODELS.format("1.7B"), MODELS.format("135M")),
    "kv_dtypes": partial(kv_dtypes, DEFAULT_MODEL),
    "replicas": partial(scaling.replicas, DEFAULT_MODEL),
    "split": partial(scaling.split, DEFAULT_MODEL),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="compiled for this CPU")
    parser.add_argument("--ik-llama-server", type=Path, help="ik_llama.cpp's, likewise")
    modes = Peers.flash_attention
    parser.add_argument("--flash-attention", nargs="+", choices=modes, default=modes)
    parser.add_argument("--openvino-python", type=Path, help="a Python with openvino-genai")
    parser.add_argument("--gguf-dir", type=Path, help="holds SmolLM2-360M-Instruct-Q8_0.gguf etc.")
    parser.add_argument("--builds", nargs="*", choices=BUILDS, default=list(BUILDS))
    trials = [*WORKLOADS, "quality"]
    parser.add_argument("--workloads", nargs="*", choices=trials, default=trials)
    figures = [*service.FIGURES, *OWN_SERVERS]
    parser.add_argument("--figures", nargs="*", choices=figures, default=figures)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    if args.builds and not args.gguf_dir:
        parser.error(
            "give --gguf-dir and the peers' paths, or an empty --builds to run only Despina"
        )
    return args


def record(path: Path, section: str, name: str, result: dict) -> None:
    print(f"{section}, {name}: {json.dumps(result)}", flush=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    results.setdefault(section, {})[name] = result
    path.write_text(json.dumps(results, indent=1) + "\n")


def main() -> None:
    args = parse_arguments()
    for build in args.builds:
        model, bits = BUILDS[build]
        model = str(args.gguf_dir / model) if model == RANDOM_HYBRID else model
        peers = Peers(
            args.gguf_dir,
            args.llama_server,
            None if build == HYBRID else args.ik_llama_server,
            None if build in (MIXTURE, HYBRID) else args.openvino_python,
            tuple(args.flash_attention),
        )
        for name in args.workloads:
            if name != "quality":
                result = compare(model, bits, WORKLOADS[name], peers, args.rounds)
            elif build != HYBRID:
                result = quality(model, bits, peers)
            else:
                continue  # Random weights have no quality to lose.
            record(args.out, build, name, result)

    if names := [name for name in service.FIGURES if name in args.figures]:
        with Server(DEFAULT_MODEL) as server:
            figures = service.Service(server, DEFAULT_MODEL, args.rounds)
            for name in names:
                record(args.out, "service", name, getattr(figures, name)())
    for name, figure in OWN_SERVERS.items():
        if name in args.figures:
            record(args.out, "service", name, figure(args.rounds))
    if args.out == RESULTS:
        subprocess.run([sys.executable, "-m", "scripts.update_docs"], check=True)


if __name__ == "__main__":
    main()
