"""Runs one workload on every contender, in turns, so that all meet the same noise."""

import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from despina.clients.bench.prompts import random_prompt
from despina.convert import SourceSettings, prepare
from scripts.benchmark import contenders
from scripts.benchmark.builds import Build
from scripts.benchmark.contenders import Contender
from scripts.benchmark.limits import Limit, Machine
from scripts.benchmark.workloads import Workload

_WARMUP_TOKENS = 16


@dataclass(frozen=True)
class Peers:
    gguf_dir: Path
    #: By a peer's name, its server, or OpenVINO's Python.
    programs: dict[str, Path]
    #: The settings that llama.cpp tries.
    flash_attention: tuple[str, ...] = ("on", "off")

    def program(self, name: str, build: Build) -> Path | None:
        return None if name in build.without else self.programs.get(name)


@dataclass
class _Entry:
    setting: str
    contender: Contender
    scores: list[float]
    peak_bytes: int = 0
    primed: list[str] | None = None


def compare(build: Build, workload: Workload, peers: Peers, rounds: int) -> dict:
    """A peer runs the first round in each of its settings, and the others in its best one."""
    model = prepare(build.source(peers.gguf_dir), SourceSettings(quantization=build.quantization))
    limit = Limit(model.manifest.graph_path(model.folder), Machine.measure())
    rng = random.Random(0)
    with ExitStack() as stack:
        field = {
            name: [_enter(stack, setting, starter, rng) for setting, starter in settings.items()]
            for name, settings in starters(build, workload, peers).items()
        }
        if build.is_trained:
            field = _without_nonsense(field)
        for _ in range(rounds):
            prompts = workload.prompts(rng)
            for name, entries in field.items():
                for entry in entries:
                    _run_round(entry, workload, prompts)
                field[name] = [max(entries, key=lambda entry: entry.scores)]
    return {"limit": round(workload.best_score(limit), 1)} | {
        name: {
            "median": round(statistics.median(best.scores), 1),
            "rounds": [round(score, 1) for score in best.scores],
            "setting": best.setting,
            "peak_mb": round(best.peak_bytes / 1e6),
        }
        for name, [best] in field.items()
    }


def _without_nonsense(field: dict[str, list[_Entry]]) -> dict[str, list[_Entry]]:
    """A peer's setting that writes nonsense is left out. If Despina does, the run fails."""
    sane = defaultdict(list)
    for name, entries in field.items():
        for entry in entries:
            try:
                entry.contender.check_text(name)
            except SystemExit as reason:
                if name == "Despina":
                    raise
                print(f"  Left out, with {entry.setting}. {reason}", flush=True)
            else:
                sane[name].append(entry)
    return sane


def starters(build: Build, workload: Workload, peers: Peers) -> dict[str, dict]:
    gguf, source = build.gguf(peers.gguf_dir), build.source(peers.gguf_dir)
    field = {"Despina": {"defaults": contenders.despina(source, build.quantization)}}
    if program := peers.program("ik_llama.cpp", build):
        field["ik_llama.cpp"] = {
            "-fa on -rtr": contenders.llama_server(program, gguf, workload, "on", "-rtr")
        }
    if program := peers.program("llama.cpp", build):
        field["llama.cpp"] = {
            f"flash attention {mode}": contenders.llama_server(program, gguf, workload, mode)
            for mode in peers.flash_attention
        }
    if python := peers.program("OpenVINO", build):
        # Its default, and all of a long prompt in one step.
        is_long = workload.streams * workload.input_tokens > 256 and workload.counts != "decode"
        field["OpenVINO"] = {
            f"{size} batched tokens": contenders.openvino(python, gguf, workload, size)
            for size in ((256, 2048) if is_long else (256,))
        }
    return field


def _enter(stack: ExitStack, setting: str, starter, rng: random.Random) -> _Entry:
    contender = stack.enter_context(starter)
    contender.run([random_prompt(rng, _WARMUP_TOKENS)], _WARMUP_TOKENS)
    return _Entry(setting, contender, [])


def _run_round(entry: _Entry, workload: Workload, prompts: list[list[str]]) -> None:
    if workload.counts == "decode" and not entry.primed:
        entry.primed = entry.contender.prime(prompts[0])
    reports = []
    for turn, (_, asked) in zip(prompts, workload.turns, strict=True):
        reports.append(report := entry.contender.run(entry.primed or turn, asked))
        if report.output_tokens != workload.streams * asked:
            raise SystemExit(f"{report.model} gave {report.output_tokens} tokens, not all of them.")
    if not entry.primed and reports[0].cached_tokens > reports[0].input_tokens / 20:
        raise SystemExit(f"{report.model} had the prompts in its cache.")
    time.sleep(contenders.SETTLING_SECONDS)
    entry.scores.append(workload.score(reports))
    print(f"  {report.model}, {entry.setting}: {entry.scores[-1]:.1f}", flush=True)
    entry.peak_bytes = max(entry.peak_bytes, entry.contender.memory_bytes())
