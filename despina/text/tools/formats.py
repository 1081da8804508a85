"""How each family of models writes tool calls and think blocks. A new format is one more entry."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from despina.errors import SetupError, quoted

#: JSON's whitespace, as a pattern that Python and llguidance read alike.
SPACE = r"[ \t\r\n]"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: trigger, lead, NAME, middle, ARGUMENTS, (joint, NAME, ...)*, end.

    Outside the trigger, the model may leave out or change each space and newline.
    """

    #: The triggers, each with the lead that follows it. The first is the usual one.
    openings: Mapping[str, str]
    middle: str
    #: None if a reply holds only one call.
    joint: str | None
    end: str
    #: Whether text may come before the calls.
    follows_text: bool = True
    #: The parts of the above that the family has special tokens for.
    markers: tuple[str, ...] = ()
    #: Mistral's templates refuse any call id but nine letters or digits.
    has_short_ids: bool = False

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """The text of calls, each given as its name and arguments."""
        opening = "".join(next(iter(self.openings.items())))
        bodies = (
            spell_name(name) + self.middle + json.dumps(arguments, ensure_ascii=False)
            for name, arguments in calls
        )
        return opening + (self.joint or f"{self.end}\n{opening}").join(bodies) + self.end

    def shows_call(self, text: str, name: str) -> bool:
        """Whether the text holds a call to `name` in this format."""
        return any(
            re.search(re.escape(trigger) + loosely(lead + name + self.middle), text)
            for trigger, lead in self.openings.items()
        )


@dataclass(frozen=True)
class ThinkFormat:
    start: str
    end: str


def spell_name(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def loosely(text: str) -> str:
    """A pattern for the text in which each space or newline is optional."""
    return f"{SPACE}?".join(map(re.escape, re.split("[ \n]", text)))


HERMES = ToolFormat(
    openings={"<tool_call>": '\n{"name": "'},
    middle='", "arguments": ',
    joint='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
MISTRAL = ToolFormat(
    openings={"[TOOL_CALLS]": ' [{"name": "'},
    middle='", "arguments": ',
    joint='}, {"name": "',
    end="}]",
    markers=("[TOOL_CALLS]",),
    has_short_ids=True,
)
MISTRAL_ARGS = ToolFormat(
    openings={"[TOOL_CALLS]": ""},
    middle="[ARGS]",
    joint="[TOOL_CALLS]",
    end="",
    markers=("[TOOL_CALLS]", "[ARGS]"),
    has_short_ids=True,
)
LLAMA3 = ToolFormat(
    openings={
        '{"name"': ': "',
        '{"type": "function"': ', "name": "',
        "<|python_tag|>": '{"name": "',
    },
    middle='", "parameters": ',
    joint=None,
    end="}",
    follows_text=False,
    markers=("<|python_tag|>",),
)
THINK = ThinkFormat("<think>", "</think>")

#: By the names that `--tool-call-parser` takes. Where a name has several, the template decides.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "auto": (HERMES, MISTRAL, MISTRAL_ARGS, LLAMA3),
    "hermes": (HERMES,),
    "mistral": (MISTRAL, MISTRAL_ARGS),
    "llama3_json": (LLAMA3,),
    "llama4_json": (LLAMA3,),
}

#: By the names that `--reasoning-parser` takes.
THINK_FORMATS: dict[str, ThinkFormat] = {
    "deepseek_r1": THINK,
    "qwen3": THINK,
    "glm45": THINK,
    "mistral": ThinkFormat("[THINK]", "[/THINK]"),
    "seed_oss": ThinkFormat("<seed:think>", "</seed:think>"),
}


def tool_formats(parser: str) -> tuple[ToolFormat, ...]:
    if parser not in TOOL_FORMATS:
        raise _unknown("--tool-call-parser", parser, TOOL_FORMATS)
    return TOOL_FORMATS[parser]


def think_format(parser: str, template_source: str) -> ThinkFormat | None:
    if parser == "auto":
        for known in THINK_FORMATS.values():
            if known.start in template_source or known.end in template_source:
                return known
    elif parser != "none" and parser not in THINK_FORMATS:
        raise _unknown("--reasoning-parser", parser, ["auto", "none", *THINK_FORMATS])
    return THINK_FORMATS.get(parser)


def _unknown(flag: str, name: str, known: Iterable[str]) -> SetupError:
    return SetupError(f"Unknown {flag} {quoted(name)}. Choose one of: {', '.join(known)}.")
