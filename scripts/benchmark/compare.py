"""Runs one workload on every contender, in turns, so that all meet the same noise."""

import random
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from despina.clients.bench.prompts import random_prompt
from scripts.benchmark import contenders
from scripts.benchmark.contenders import Contender
from scripts.benchmark.workloads import Workload

GGUF_TYPES = {8: "Q8_0", 4: "Q4_0"}
_WARMUP_TOKENS = 16


@dataclass(frozen=True)
class Peers:
    """A peer without a path is left out."""

    gguf_dir: Path
    llama_server: Path | None = None
    ik_llama_server: Path | None = None
    openvino_python: Path | None = None
    #: The settings that llama.cpp tries.
    flash_attention: tuple[str, ...] = ("on", "off")

    def gguf(self, model: str, kind: str) -> Path:
        path = self.gguf_dir / f"{model.rpartition('/')[2]}-{kind}.gguf"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. docs/performance.md says how to make it.")
        return path


@dataclass
class _Entry:
    setting: str
    contender: Contender
    scores: list[float]
    peak_bytes: int = 0
    primed: list[str] | None = None


def compare(model: str, bits: int, workload: Workload, peers: Peers, rounds: int) -> dict:
    """A peer runs the first round in each of its settings, and the others in its best one."""
    starters, rng = _starters(model, bits, workload, peers), random.Random(0)
    with ExitStack() as stack:
        field = {
            name: [_enter(stack, setting, starter, rng) for setting, starter in settings.items()]
            for name, settings in starters.items()
        }
        for _ in range(rounds):
            prompts = [random_prompt(rng, workload.input_tokens) for _ in range(workload.streams)]
            for name, entries in field.items():
                for entry in entries:
                    _run_round(entry, workload, prompts)
                field[name] = [max(entries, key=lambda entry: entry.scores)]
    return {
        name: {
            "median": round(statistics.median(best.scores), 1),
            "rounds": [round(score, 1) for score in best.scores],
            "setting": best.setting,
            "peak_mb": round(best.peak_bytes / 1e6),
        }
        for name, [best] in field.items()
    }


def _starters(model: str, bits: int, workload: Workload, peers: Peers) -> dict[str, dict]:
    gguf = peers.gguf(model, GGUF_TYPES[bits])
    starters = {"Despina": {"defaults": contenders.despina(model, bits)}}
    if program := peers.llama_server:
        starters["llama-server"] = {
            f"flash attention {mode}": contenders.llama_server(program, gguf, workload, mode)
            for mode in peers.flash_attention
        }
    if program := peers.ik_llama_server:
        starters["ik_llama.cpp"] = {
            "-fa on -rtr": contenders.llama_server(program, gguf, workload, "on", "-rtr")
        }
    if python := peers.openvino_python:
        # Its default, and all of a long prompt in one step.
        has_long_prompts = workload.streams * workload.input_tokens > 256 and not workload.is_primed
        starters["OpenVINO"] = {
            f"{size} batched tokens": contenders.openvino(python, gguf, workload, size)
            for size in ((256, 2048) if has_long_prompts else (256,))
        }
    return starters


def _enter(stack: ExitStack, setting: str, starter, rng: random.Random) -> _Entry:
    contender = stack.enter_context(starter)
    contender.run([random_prompt(rng, _WARMUP_TOKENS)], _WARMUP_TOKENS)
    return _Entry(setting, contender, [])


def _run_round(entry: _Entry, workload: Workload, prompts: list[str]) -> None:
    if workload.is_primed and not entry.primed:
        entry.primed = entry.contender.prime(prompts)
    report = entry.contender.run(entry.primed or prompts, workload.output_tokens)
    if report.output_tokens != workload.streams * workload.output_tokens:
        raise SystemExit(f"{report.model} gave {report.output_tokens} tokens, not all of them.")
    if not workload.is_primed and report.cached_tokens > report.input_tokens / 20:
        raise SystemExit(f"{report.model} had the prompts in its cache.")
    entry.scores.append(workload.score(report))
    print(f"  {report.model}, {entry.setting}: {entry.scores[-1]:.1f}", flush=True)
    entry.peak_bytes = max(entry.peak_bytes, entry.contender.memory_bytes())
