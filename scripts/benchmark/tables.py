"""The tables and the chart of docs/performance.md, made from docs/performance.json."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from itertools import product
from pathlib import Path

from scripts.benchmark.builds import BUILDS, HEADLINE

RESULTS = Path(__file__).resolve().parents[2] / "docs/performance.json"
CHART = RESULTS.with_suffix(".svg")
CONTENDERS = {
    "Despina": "#0b7285",
    "ik_llama.cpp": "#b5651d",
    "llama.cpp": "#e8a33d",
    "OpenVINO": "#9aa5b1",
}

#: Each figure's label, and a sentence that takes its values in order.
_SENTENCES = {
    "overhead": (
        "The cost of serving",
        "A crowd gets {1} tokens a second, {2}% under a bare runner",
    ),
    "next_turn": ("The prefix cache", "2,000 tokens take {} ms, and their next turn {} ms"),
    "memory": ("Memory after a crowd", "{} MB, of which {} MB is not weights or KV cache"),
    "idle": ("CPU when idle", "{}% of a core"),
    "warm_start": ("A start with a converted model", "{} seconds"),
    "swap": (
        "A swap of models, to the first token",
        "{} seconds to Granite 1B-A400M, and {} to SmolLM2-1.7B",
    ),
    "draft_model": ("135M as the `--spec-model` of 1.7B", "Free text is {2} times as fast"),
}
_REPLICAS = ("Two replicas", "{1} output tokens a second, {2} times one replica's {0}")

Table = tuple[list[str], list[list[str]]]


def _results() -> dict[str, dict]:
    """By CPU, section and name. A CPU that was measured later comes later."""
    return json.loads(RESULTS.read_text())


def _trials(cpu: str, title: str) -> dict[str, dict]:
    measured = _results()[cpu].get(title, {})
    return {name: measured[name] for name in BUILDS[title].trials if name in measured}


def _medians(trial: dict) -> dict[str, float]:
    return {name: trial[name]["median"] for name in CONTENDERS if name in trial}


def _speed_rows(cpu: str, title: str) -> list[list[str]]:
    """A cell is empty where a peer did not run."""
    rows = []
    for workload, trial in _trials(cpu, title).items():
        if workload != "quality":
            ours, *peers = (medians := _medians(trial)).values()
            cells = [_number(medians[name]) if name in medians else "" for name in CONTENDERS]
            ratio = f"{ours / max(peers):.2f}" if peers else ""
            rows.append([workload, *cells, ratio, f"{ours / trial['limit']:.0%}"])
    return rows


def speeds() -> Table:
    rows = [
        [*(("", "") if index else (title, cpu)), *row]
        for title in BUILDS
        for cpu in _results()
        for index, row in enumerate(_speed_rows(cpu, title))
    ]
    ratios = ("times the best peer", "of the limit")
    return ["model", "CPU", "tokens a second", *CONTENDERS, *ratios], rows


def quality_and_memory() -> Table:
    cells = {}
    for title, cpu in product(BUILDS, _results()):
        if kl := _trials(cpu, title).get("quality"):
            cells[title, "mean KL"] = {name: f"{value:.4f}" for name, value in kl.items()}
        if solo := _trials(cpu, title).get("solo"):
            peaks = {name: f"{solo[name]['peak_mb']:,}" for name in _medians(solo)}
            cells[title, "memory, MB"] = peaks
    rows = [[*key, *(each.get(name, "") for name in CONTENDERS)] for key, each in cells.items()]
    return ["model", "", *CONTENDERS], rows


def _on_each_cpu(figure: str) -> list[tuple[str, dict]]:
    services = {cpu: sections["service"] for cpu, sections in _results().items()}
    return [(cpu, figures[figure]) for cpu, figures in services.items() if figure in figures]


def limits() -> Table:
    names = ("bytes_per_second", "products_per_second")
    rows = [[cpu, *(_number(rates[n]) for n in names)] for cpu, rates in _on_each_cpu("machine")]
    return ["CPU", "GB read a second", "billions of int8 products a second"], rows


def service(figure: str, label: str) -> Table:
    cpu, results = _on_each_cpu(figure)[-1]
    body = [[name, *map(_number, values.values())] for name, values in results.items()]
    return [f"{label} ({cpu})", *next(iter(results.values()))], body


def sentences(figures: dict[str, tuple[str, str]]) -> Table:
    rows = []
    for figure, (label, sentence) in figures.items():
        cpu, values = _on_each_cpu(figure)[-1]
        rows.append([label, sentence.format(*map(_number, values.values())), cpu])
    return ["figure", "measured", "CPU"], rows


#: By the name that a page asks for.
TABLES: dict[str, Callable[[], Table]] = {
    "speeds": speeds,
    "quality and memory": quality_and_memory,
    "limits": limits,
    "single figures": partial(sentences, _SENTENCES),
    "replicas": partial(sentences, {"replicas": _REPLICAS}),
    "streams": partial(service, "streams", "streams"),
    "lengths": partial(service, "lengths", "prompt tokens"),
    "gaps": partial(service, "gaps", "streams"),
    "drafts": partial(service, "drafts", "task"),
    "grammar": partial(service, "grammar", "streams"),
    "KV dtypes": partial(service, "kv_dtypes", "`--kv-cache-dtype`"),
    "split": partial(service, "split", "the prompt is computed"),
}


def _number(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def chart() -> str:
    """One group of bars for each CPU and workload, each scaled to its own fastest."""
    parts, y = [], 12
    groups = [(cpu, *each) for cpu in _results() for each in _trials(cpu, HEADLINE).items()]
    for cpu, workload, trial in groups:
        results = _medians(trial)
        parts += [
            f'<text x="12" y="{y + 13}" font-weight="bold">{workload}</text>',
            f'<text x="12" y="{y + 33}">{cpu}</text>',
        ]
        for name, speed in results.items():
            width, colour = round(350 * speed / max(results.values())), CONTENDERS[name]
            parts += [
                f'<text x="222" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="230" y="{y}" width="{width}" height="17" fill="{colour}"/>',
                f'<text x="{236 + width}" y="{y + 13}">{_number(speed)}</text>',
            ]
            y += 20
        y += 14
    parts.append(f'<text x="230" y="{y + 6}">Tokens a second, {HEADLINE}</text>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y + 20}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
