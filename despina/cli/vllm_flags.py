"""What becomes of each flag of `vllm serve` that is not also an option of ours."""

import json
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from despina.cli.options import name_of
from despina.errors import UsageError, quoted

SHORT_FLAGS = {
    "-i": "--input-file",
    "-o": "--output-file",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
}

_SPECULATIVE_KEYS = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}
_TRUTHS = dict.fromkeys(("yes", "on", "1"), "true") | dict.fromkeys(("no", "off", "0"), "false")


@dataclass(frozen=True)
class Rule:
    """See vllm_flags.toml."""

    flags: str
    says: str = ""
    accepts: str = ""
    means: str = ""
    switch: bool = False
    value: int | None = None

    @property
    def is_switch(self) -> bool:
        return self.switch or self.accepts in ("true", "false", "true false")

    @property
    def always_stops(self) -> bool:
        return not self.accepts and not self.means

    def apply(self, value: Any, origin: str) -> dict[str, Any]:
        """The options of ours that a use of the flag amounts to."""
        if self.flags == "speculative-config":
            return _speculative_options(value, origin)
        if self.means and self.value is None:
            return {name_of(self.means): value}
        word = str(value).lower()
        word = _TRUTHS.get(word, word) if self.is_switch else word
        if self.means and word in ("true", "false"):
            return {name_of(self.means): self.value} if word == "true" else {}
        if word not in self.accepts.split():
            raise self.refusal(origin)
        return {}

    def refusal(self, origin: str) -> UsageError:
        if self.accepts and not self.is_switch:
            return UsageError(
                f"{origin} can only be {' or '.join(self.accepts.split())}. {self.says}"
            )
        return UsageError(f"{origin} has no meaning here. {self.says}")


def _speculative_options(value: Any, origin: str) -> dict[str, Any]:
    try:
        config = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Invalid {origin}: {error}.") from error
    if not isinstance(config, dict):
        raise UsageError(f"Invalid {origin}: it must be a JSON object.")
    for key in sorted(config.keys() - _SPECULATIVE_KEYS.keys(), key=str):
        raise UsageError(
            f"{quoted(str(key))} in {origin} has no meaning here. Remove it; the keys are "
            f"{', '.join(_SPECULATIVE_KEYS)}."
        )
    return {_SPECULATIVE_KEYS[key]: value for key, value in config.items() if value is not None}


@cache
def groups() -> dict[str, tuple[list[str], list[Rule]]]:
    """For each of vLLM's groups, the flags that we share with it, and the rules for the rest."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        title: (group.get("shared", "").split(), [Rule(**rule) for rule in group["rules"]])
        for title, group in table.items()
    }


@cache
def rules() -> dict[str, Rule]:
    return {
        name_of(flag): rule
        for _, group_rules in groups().values()
        for rule in group_rules
        for flag in rule.flags.split()
    }
