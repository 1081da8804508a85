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
    llama_server: Path
    openvino_python: Path
    gguf_dir: Path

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
    gguf, rng = peers.gguf(model, GGUF_TYPES[bits]), random.Random(0)
    # Its default, and all of a long prompt in one step.
    batch_sizes = (256, 2048) if workload.streams * workload.input_tokens > 256 else (256,)
    starters = {
        "Despina": {"defaults": contenders.despina(model, bits)},
        "llama-server": {
            f"flash attention {mode}": contenders.llama_server(
                peers.llama_server, gguf, workload, mode
            )
            for mode in ("on", "off")
        },
        "OpenVINO": {
            f"{size} batched tokens": contenders.openvino(
                peers.openvino_python, gguf, workload, size
            )
            for size in batch_sizes[: 1 if workload.is_primed else None]
        },
    }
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
