"""Gives the same GGUF files to Despina and its peers, and measures what a user would notice.

python -m scripts.benchmark.files FILE... --llama-server PATH [--original F16_FILE]
"""

import argparse
import os
import random
import statistics
import time
from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from despina.clients.bench.prompts import random_prompt
from despina.convert import SourceSettings, prepare
from despina.machine import cache_dir
from despina.runners.stored import weights_bytes
from despina.sources.files import files_under
from scripts.benchmark import contenders
from scripts.benchmark.contenders import Contender
from scripts.benchmark.quality import Reference
from scripts.benchmark.workloads import WORKLOADS

_TRIALS = ("solo", "first token")
#: By figure and contender.
Figures = dict[str, dict[str, float]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--ik-llama-server", type=Path)
    parser.add_argument("--original", type=Path, help="the unquantised GGUF file, for the KL")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.original and not args.llama_server:
        parser.error("--original needs --llama-server, beside which is llama-perplexity")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_dir()) as scratch:
        reference = args.original and Reference.make(
            args.llama_server, args.original, Path(scratch)
        )
        for index, file in enumerate(args.files):
            # A cache of its own makes the start a first one.
            with patch.dict(os.environ, DESPINA_CACHE_DIR=f"{scratch}/{index}"):
                figures = _measure(file, args, reference)
            print(f"\n{file.name}, {file.stat().st_size / 1e6:.0f} MB")
            for figure, values in figures.items():
                print(
                    f"  {figure}:", ", ".join(f"{k} {v:.4g}" for k, v in values.items()), flush=True
                )


def _measure(file: Path, args: argparse.Namespace, reference: Reference | None) -> Figures:
    figures: Figures = defaultdict(dict)
    with ExitStack() as stack:
        field = {}
        for name, starter in _starters(file, args).items():
            began = time.monotonic()
            field[name] = stack.enter_context(starter)
            figures["first start, seconds"][name] = time.monotonic() - began
            field[name].check_text(name)
        figures |= _speeds(field, args.rounds)
        figures["memory, MB"] = {name: each.memory_bytes() / 1e6 for name, each in field.items()}
    model, size = prepare(str(file), SourceSettings()), file.stat().st_size
    figures["over the file's size"] = {
        "weights in memory": weights_bytes(model.manifest.graph_path(model.folder)) / size,
        "extra disk": sum(each.stat().st_size for each in files_under(cache_dir())) / size,
    }
    if reference:
        figures["KL"] = {"Despina": reference.our_kl(model), "llama.cpp": reference.llama_kl(file)}
    return figures


def _starters(file: Path, args: argparse.Namespace) -> dict[str, AbstractContextManager[Contender]]:
    starters = {"Despina": contenders.despina(str(file), "auto")}
    longest = WORKLOADS["first token"]
    if program := args.llama_server:
        starters["llama.cpp"] = contenders.llama_server(program, file, longest, "on")
    if program := args.ik_llama_server:
        starters["ik_llama.cpp"] = contenders.llama_server(program, file, longest, "on", "-rtr")
    return starters


def _speeds(field: dict[str, Contender], rounds: int) -> Figures:
    """The contenders take turns, so that all meet the same noise."""
    rng, figures = random.Random(0), {}
    for trial in _TRIALS:
        workload, scores = WORKLOADS[trial], defaultdict(list)
        [(length, asked)] = workload.turns
        for prompt in (random_prompt(rng, length) for _ in range(rounds)):
            for name, contender in field.items():
                scores[name].append(workload.score([contender.run([prompt], asked)]))
        figures[f"{trial}, tokens a second"] = {k: statistics.median(v) for k, v in scores.items()}
    return figures


if __name__ == "__main__":
    main()
