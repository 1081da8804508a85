"""The tables and the chart of docs/performance.md, made from docs/performance.json."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[2] / "docs/performance.json"
CHART = RESULTS.with_suffix(".svg")
CONTENDERS = {
    "Despina": "#0b7285",
    "llama-server": "#e8a33d",
    "ik_llama.cpp": "#b5651d",
    "OpenVINO": "#9aa5b1",
}
HEADLINE = "360M, 8 bits"
MIXTURE = "Granite 1B-A400M, 8 bits"
HYBRID = "qwen3_5 0.8B, 8 bits"

_SINGLE_FIGURES = {
    "bandwidth": "One stream's tokens a second, against the limit that memory sets",
    "overhead": "The crowd's tokens a second, and what serving costs",
    "next_turn": "First token of a 2,000-token conversation",
    "memory": "Summed PSS after the crowd",
    "idle": "CPU when idle",
    "warm_start": "Start with a converted model",
    "draft_model": "Free text from 1.7B, with 135M as its `--spec-model`",
}

Table = tuple[list[str], list[list[str]]]


def _results() -> dict:
    return json.loads(RESULTS.read_text())


def _builds() -> dict:
    return {name: trials for name, trials in _results().items() if name != "service"}


def _speeds(trials: dict) -> dict[str, dict[str, float]]:
    return {
        workload: {name: result["median"] for name, result in results.items()}
        for workload, results in trials.items()
        if workload != "quality"
    }


def _present(results: list[dict]) -> list[str]:
    return [name for name in CONTENDERS if any(name in each for each in results)]


def speeds(builds: list[str]) -> Table:
    """A cell is empty where a peer did not run."""
    measured = {
        (build, workload): results
        for build in builds
        for workload, results in _speeds(_builds().get(build, {})).items()
    }
    names = _present(list(measured.values()))
    rows = [
        [
            *labels,
            *(_number(each[name]) if name in each else "" for name in names),
            *(f"{each['Despina'] / each[name]:.2f}" if name in each else "" for name in names[1:]),
        ]
        for labels, each in measured.items()
    ]
    return ["model", "tokens a second", *names, *(f"ratio to {name}" for name in names[1:])], rows


def headline() -> Table:
    heading, rows = speeds([HEADLINE])
    return heading[1:], [row[1:] for row in rows]


def other_builds() -> Table:
    return speeds([name for name in _builds() if name not in (HEADLINE, MIXTURE, HYBRID)])


def quality_and_memory() -> Table:
    cells = {}
    for build, trials in _builds().items():
        if kl := trials.get("quality"):
            cells[build, "mean KL"] = {name: f"{value:.4f}" for name, value in kl.items()}
        if crowd := trials.get("crowd"):
            peaks = {name: f"{result['peak_mb']:,}" for name, result in crowd.items()}
            cells[build, "peak memory, MB"] = peaks
    names = _present(list(cells.values()))
    rows = [[*labels, *(each.get(name, "") for name in names)] for labels, each in cells.items()]
    return ["model", "", *names], rows


def service(figure: str, label: str) -> Table:
    results = _results()["service"][figure]
    body = [[name, *map(_number, values.values())] for name, values in results.items()]
    return [label, *next(iter(results.values()))], body


def single_figures(labels: dict[str, str]) -> Table:
    results = _results()["service"]
    return ["figure", "measured"], [
        [label, "; ".join(f"{name}: {_number(value)}" for name, value in results[figure].items())]
        for figure, label in labels.items()
    ]


#: By the name that a page asks for.
TABLES: dict[str, Callable[[], Table]] = {
    "headline": headline,
    "other builds": other_builds,
    "mixtures and hybrids": partial(speeds, [MIXTURE, HYBRID]),
    "quality and memory": quality_and_memory,
    "single figures": partial(single_figures, _SINGLE_FIGURES),
    "replicas": partial(single_figures, {"replicas": "Output tokens a second"}),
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
    """One group of bars for each workload, each scaled to its own fastest."""
    parts, y = [], 12
    for workload, results in _speeds(_builds()[HEADLINE]).items():
        parts.append(f'<text x="12" y="{y + 13}" font-weight="bold">{workload}</text>')
        for name, speed in results.items():
            width, colour = round(380 * speed / max(results.values())), CONTENDERS[name]
            parts += [
                f'<text x="192" y="{y + 13}" text-anchor="end">{name}</text>',
                f'<rect x="200" y="{y}" width="{width}" height="17" fill="{colour}"/>',
                f'<text x="{206 + width}" y="{y + 13}">{_number(speed)}</text>',
            ]
            y += 20
        y += 14
    parts.append(f'<text x="200" y="{y + 6}">Tokens a second, SmolLM2-{HEADLINE}</text>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y + 20}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
