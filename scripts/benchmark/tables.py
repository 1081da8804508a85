"""The tables and the chart of docs/performance.md, made from docs/performance.json."""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from operator import itemgetter, truediv
from pathlib import Path
from statistics import median

from scripts.benchmark.builds import BUILDS, HEADLINES
from scripts.benchmark.workloads import WORKLOADS

RESULTS = Path(__file__).resolve().parents[2] / "docs/performance.json"
CHART = RESULTS.with_suffix(".svg")
CONTENDERS = {
    "Despina": "#0b7285",
    "ik_llama.cpp": "#b5651d",
    "llama.cpp": "#e8a33d",
    "OpenVINO": "#9aa5b1",
}

#: For each of the service's figures, a sentence that takes its values in order.
_SENTENCES = {
    "bandwidth": "One stream uses {1}% of the memory's bandwidth, and with Granite {3}%.",
    "overhead": "A crowd gets {2}% less than with no sampling, Triton or gateway.",
    "next_turn": "A chat of 2,000 tokens takes {0} ms, and its next turn {1} ms.",
    "gaps": "Beside a 2,000-token prompt, one stream pauses up to {1} ms, and 16 up to {9}.",
    "drafts": "Prompt lookup makes a copy {2} times as fast, an edit {5} times, and free text {8}.",
    "grammar": "Under a JSON schema, one stream keeps {2}% of its speed, and 16 keep {5}%.",
    "memory": "After a crowd, {1} MB of memory is neither weights nor KV cache.",
    "idle": "An idle server takes {0}% of a core.",
    "warm_start": "A start with a converted model takes {0} seconds.",
    "swap": "A swap to Granite takes {0} seconds, and one to SmolLM2-1.7B {1}.",
}

Table = tuple[list[str], list[list[str]]]


def _results() -> dict[str, dict]:
    """By section and name."""
    return json.loads(RESULTS.read_text())


def _trials(*names: str) -> Iterator[tuple[str, str, dict]]:
    """The title of each build, and the name and the result of each of these trials that it had."""
    results = _results()
    for title, build in BUILDS.items():
        for name in build.trials:
            if name in names and name in results.get(title, {}):
                yield title, name, results[title][name]


def _medians(trial: dict) -> dict[str, float]:
    return {name: trial[name]["median"] for name in CONTENDERS if name in trial}


def _cells(values: dict[str, float]) -> list[str]:
    """A cell is empty where a peer did not run."""
    return [_number(values[name]) if name in values else "" for name in CONTENDERS]


def _lead(trial: dict) -> str:
    """Each round is compared with the peer's own, since the machine drifts between rounds."""
    ours, *peers = (trial[name] for name in CONTENDERS if name in trial)
    if not peers:
        return ""
    best = max(peers, key=itemgetter("median"))
    return f"{median(map(truediv, ours['rounds'], best['rounds'])):.2f}"


def speeds() -> Table:
    rows, last_title = [], None
    for title, workload, trial in _trials(*WORKLOADS):
        label = "" if title == last_title else title
        rows.append([label, workload, *_cells(_medians(trial)), _lead(trial)])
        last_title = title
    return ["model", "tokens a second", *CONTENDERS, "times the best peer"], rows


def quality() -> Table:
    names = [name for name in CONTENDERS if name != "ik_llama.cpp"]
    rows = [
        [title, *(f"{kl[name]:.4f}" if name in kl else "" for name in names)]
        for title, _, kl in _trials("quality")
    ]
    return ["mean KL", *names], rows


def files() -> Table:
    rows = []
    for title, _, trial in _trials("first start"):
        seconds = trial["seconds"]
        figures = trial["memory"], trial["disk"], seconds["Despina"], seconds["ik_llama.cpp"]
        rows.append([title, *map(_number, figures)])
    return ["file", "memory", "disk", "first start, seconds", "ik_llama.cpp's"], rows


def serving() -> Table:
    measured = _results()["service"]
    sentences = [
        sentence.format(*map(_number, _leaves(measured[figure])))
        for figure, sentence in _SENTENCES.items()
    ]
    return ["measured"], [[sentence] for sentence in sentences]


def _leaves(figure: dict | float) -> list[float]:
    if not isinstance(figure, dict):
        return [figure]
    return [leaf for each in figure.values() for leaf in _leaves(each)]


def kv_dtypes() -> Table:
    results = _results()["service"]["kv_dtypes"]
    body = [[name, *map(_number, values.values())] for name, values in results.items()]
    return ["`--kv-cache-dtype`", *next(iter(results.values()))], body


#: By the name that a page asks for.
TABLES: dict[str, Callable[[], Table]] = {
    "speeds": speeds,
    "quality": quality,
    "files": files,
    "serving": serving,
    "KV dtypes": kv_dtypes,
}


def _number(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def chart() -> str:
    """One group of bars for each build and workload, each scaled to its own fastest."""
    parts, y = [], 12
    for title, workload, trial in _trials(*WORKLOADS):
        if title not in HEADLINES:
            continue
        results = _medians(trial)
        parts += [
            f'<text x="12" y="{y + 13}" font-weight="bold">{workload}</text>',
            f'<text x="12" y="{y + 33}">{title.partition(", ")[2]}</text>',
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
    parts.append(f'<text x="230" y="{y + 6}">Tokens a second</text>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y + 20}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
