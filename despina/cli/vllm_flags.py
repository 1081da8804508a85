"""What becomes of each flag of `vllm serve` that is not also an option of ours."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from despina.cli.spellings import speculative_values
from despina.cli.values import Given, UsageError, Values, name_of

SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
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

    @property
    def is_switch(self) -> bool:
        return self.switch or self.accepts in ("true", "false")

    @property
    def always_stops(self) -> bool:
        return not self.accepts and not self.means

    def apply(self, name: str, given: Given) -> Values:
        """The options of ours that a use of the flag amounts to."""
        if name == "speculative_config":
            return speculative_values(given)
        if self.means:
            return {name_of(self.means): given}
        value = str(given.value).lower()
        if (_TRUTHS.get(value, value) if self.is_switch else value) not in self.accepts.split():
            raise self.refusal(given.origin)
        return {}

    def refusal(self, origin: str) -> UsageError:
        if self.accepts and not self.is_switch:
            return UsageError(
                f"{origin} can only be {' or '.join(self.accepts.split())}. {self.says}"
            )
        return UsageError(f"{origin} has no meaning here. {self.says}")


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
