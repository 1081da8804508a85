"""Rewrites the tables that come from the settings models and from the benchmark's results.

Run it from the checkout's root, as `python -m scripts.update_docs`.

A page asks for one with a line `<!-- table: NAME -->`, followed by a line `<!-- end -->`.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from despina.cli import commands, vllm_flags
from despina.cli.options import Option, Section, flag_of
from despina.protocol.events import Statistics
from despina.protocol.options import GenerationOptions
from scripts.benchmark import tables as benchmark

DOCS = Path(__file__).resolve().parent.parent / "docs"
PAGES = [DOCS.with_name("README.md"), *sorted(DOCS.rglob("*.md"))]
_MARKED = re.compile(r"^(<!-- table: (.+?) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def _usage(option: Option) -> str:
    if option.is_switch:
        return f"--[no-]{option.flag[2:]}" if option.default else option.flag
    return f"{option.flag} {option.placeholder}{' ...' if option.takes_several else ''}"


def _options(section: Section, label: Callable[[Option], str] = _usage) -> str:
    rows = (
        [code(label(each)), code(each.default), str(each.field.description)] for each in section
    )
    return table(["option", "default", "meaning"], rows)


def _flags(names: Iterable[str]) -> str:
    return " ".join(code(f"--{name}") for name in names)


def _verdict(rule: vllm_flags.Rule) -> str | None:
    """None if every use that asks for something stops the start."""
    if rule.means:
        to_value = "" if rule.value is None else f" to {rule.value}"
        return f"Sets {_flags(rule.means.split())}{to_value}."
    if rule.is_switch or not rule.accepts:
        return "Accepted." if "true" in rule.accepts else None
    return f"Accepted as {', '.join(map(code, rule.accepts.split()))}."


def _vllm_groups() -> str:
    rows = []
    for group, (shared, rules) in vllm_flags.groups().items():
        refused = (flag for rule in rules if not _verdict(rule) for flag in rule.flags.split())
        rows.append([group, _flags(shared), _flags(refused)])
    return table(["group", "supported", "refused"], rows)


def _vllm_accepted() -> str:
    by_verdict: dict[str, list[str]] = {}
    for name, rule in vllm_flags.rules().items():
        if verdict := _verdict(rule):
            by_verdict.setdefault(verdict, []).append(code(flag_of(name)))
    rows = ([" ".join(by_verdict[verdict]), verdict] for verdict in sorted(by_verdict))
    return table(["flags", "here"], rows)


def _generation_options() -> str:
    rows = []
    for name, field in GenerationOptions.model_fields.items():
        alias = field.validation_alias
        names = alias.choices if isinstance(alias, AliasChoices) else [name]
        default = "" if field.default in (None, [], {}) else json.dumps(field.default)
        spellings = ", ".join(code(str(each)) for each in names)
        rows.append([spellings, code(default), _range(field), str(field.description)])
    return table(["option and aliases", "default", "range", "meaning"], rows)


def _range(field: FieldInfo) -> str:
    bounds = {
        sign: getattr(each, name)
        for each in field.metadata
        for name, sign in {"gt": ">", "ge": "≥", "le": "≤"}.items()
        if hasattr(each, name)
    }
    return ", ".join(f"{sign} {bound}" for sign, bound in bounds.items() if abs(bound) < 2**31)


def _statistics() -> str:
    rows = ([code(name), str(field.description)] for name, field in Statistics.model_fields.items())
    return table(["field", "meaning"], rows)


TABLES: dict[str, Callable[[], str]] = {
    **{
        section.title: partial(_options, section)
        for command in commands.COMMANDS.values()
        for section in command.sections
    },
    commands.ENTRY.title: partial(_options, commands.ENTRY, lambda option: option.name),
    "vLLM": _vllm_groups,
    "vLLM accepted": _vllm_accepted,
    "generation options": _generation_options,
    "statistics": _statistics,
    **{name: lambda make=make: table(*make()) for name, make in benchmark.TABLES.items()},
}


def updated(page: str) -> str:
    return _MARKED.sub(lambda found: found[1] + TABLES[found[2]]() + found[3], page)


if __name__ == "__main__":
    benchmark.CHART.write_text(benchmark.chart(), encoding="utf-8")
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        if updated(text) != text:
            path.write_text(updated(text), encoding="utf-8")
            print(f"Updated {path.name}")
