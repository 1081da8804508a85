"""How each family of models writes tool calls. A new format is one more entry."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from despina.errors import SetupError, quoted
from despina.text.patterns import loosely, squeezed
from despina.text.tools.syntax import GEMMA, JSON, PYTHON_CALL, Syntax, tags

#: Stands for a call id that the model makes up. The reply gets one of ours instead.
_ID = "abcDEF123"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: trigger, lead, NAME, middle, ARGUMENTS, (joint, NAME, ...)*, end.

    Outside the trigger, the model may leave out or change each space and newline.
    """

    #: The names that `--tool-call-parser` takes for it, which are vLLM's where it has one.
    names: tuple[str, ...]
    #: The triggers, each with the lead that follows it. The first is the usual one.
    openings: Mapping[str, str]
    #: The first is the usual one.
    middles: tuple[str, ...]
    #: None if a reply holds only one call.
    joint: str | None
    end: str
    arguments: Syntax = JSON
    #: Whether text may come before the calls.
    follows_text: bool = True
    #: Mistral's templates refuse any call id but nine letters or digits.
    has_short_ids: bool = False
    #: Words that give the family away in a prompt that shows nothing of a call.
    hint: str | None = None

    @property
    def all_text(self) -> str:
        """Holds every special token that a call may need."""
        outer = (*self.openings, *self.openings.values(), *self.middles, self.joint or "", self.end)
        return " ".join((*outer, *self.arguments.parts))

    @property
    def middle_pattern(self) -> str:
        return f"(?:{'|'.join(map(loosely, self.middles))})".replace(_ID, "[a-zA-Z0-9]{9}")

    @property
    def list_joint(self) -> str | None:
        """None also if the joint only closes one call and opens the next."""
        opening = "".join(next(iter(self.openings.items())))
        is_a_list = self.joint is not None and squeezed(self.joint) != squeezed(self.end + opening)
        return self.joint if is_a_list else None

    def spell_name(self, name: str) -> str:
        is_in_quotes = self.arguments is JSON or not name.isprintable()
        return json.dumps(name, ensure_ascii=False)[1:-1] if is_in_quotes else name

    def write(self, calls: Iterable[tuple[str, dict[str, Any]]]) -> str:
        """The text of calls, each given as its name and arguments."""
        opening = "".join(next(iter(self.openings.items())))
        bodies = (
            self.spell_name(name) + self.middles[0] + self.arguments.write(arguments)
            for name, arguments in calls
        )
        joint = self.joint or f"{self.end}\n{opening}"
        return (opening + joint.join(bodies) + self.end).rstrip()

    def clues_in(self, prompt: str) -> int:
        """How surely a prompt that lists tools asks for this format. 0 if it does not."""
        trigger, lead = next(iter(self.openings.items()))
        # Bare JSON and brackets are in every list of tools.
        has_trigger = self.follows_text and trigger in prompt
        has_lead = has_trigger and bool(re.search(loosely(trigger + lead.rstrip('"')), prompt))
        return has_trigger + (has_lead and bool(lead)) + bool(self.hint and self.hint in prompt)


def _json_list(name: str, *triggers: str, close: str = "") -> ToolFormat:
    """A trigger, and then a JSON list of objects with a name and arguments."""
    openings = dict.fromkeys(triggers, '[{"name": "')
    return ToolFormat((name,), openings, ('", "arguments": ',), '}, {"name": "', "}]" + close)


HERMES = ToolFormat(
    names=("hermes", "granite4"),
    openings={"<tool_call>": '\n{"name": "'},
    middles=('", "arguments": ',),
    joint='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)
MISTRAL = replace(
    _json_list("mistral"), openings={"[TOOL_CALLS]": ' [{"name": "'}, has_short_ids=True
)
MISTRAL_ARGS = replace(
    MISTRAL, openings={"[TOOL_CALLS]": ""}, middles=("[ARGS]",), joint="[TOOL_CALLS]", end=""
)
MISTRAL_CALL_ID = replace(MISTRAL_ARGS, middles=(f"[CALL_ID]{_ID}[ARGS]", "[ARGS]"))
LLAMA3 = ToolFormat(
    names=("llama3_json", "llama4_json"),
    openings={
        '{"name"': ': "',
        '{"type": "function"': ', "name": "',
        "<|python_tag|>": '{"name": "',
    },
    middles=('", "parameters": ',),
    joint=None,
    end="}",
    follows_text=False,
)
GRANITE = _json_list("granite", "<|tool_call|>", "<tool_call>")
NEMOTRON_JSON = _json_list("nemotron_json", "<TOOLCALL>", close="</TOOLCALL>")
APRIEL = _json_list("apriel", "<tool_calls>", close="</tool_calls>")
MINIMAX_M1 = ToolFormat(
    names=("minimax",),
    openings={"<tool_calls>": '\n{"name": "'},
    middles=('", "arguments": ',),
    joint='}\n{"name": "',
    end="}\n</tool_calls>",
)
FUNCTIONARY = ToolFormat(
    names=("functionary",),
    openings={"<function=": ""},
    middles=(">",),
    joint="</function><function=",
    end="</function>",
)
APERTUS = ToolFormat(
    names=("apertus",),
    openings={"<|tools_prefix|>": '[{"'},
    middles=('": ',),
    joint='}, {"',
    end="}]<|tools_suffix|>",
)
HARMONY = ToolFormat(
    names=("openai",),
    openings={
        "<|channel|>commentary to=": "functions.",
        "<|channel|>analysis to=": "functions.",
        " to=functions.": "",
    },
    middles=tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("", "<|channel|>commentary")
        for content_type in (" <|constrain|> json", " json", "")
    ),
    joint=None,
    end="",  # `<|call|>` is an end-of-text token.
)
QWEN_XML = ToolFormat(
    names=("qwen3_coder", "qwen3_xml", "step3p5", "mimo"),
    # Qwen3-Coder often forgets the outer tag.
    openings={"<tool_call>": "\n<function=", "<function=": ""},
    middles=(">\n",),
    joint="\n\n<tool_call>\n<function=",
    end="\n",
    arguments=tags("<parameter=", ">\n", "\n</parameter>\n", "</function>\n</tool_call>"),
)
SEED = ToolFormat(
    names=("seed_oss",),
    openings={"<seed:tool_call>": "\n<function="},
    middles=(">",),
    joint="\n<seed:tool_call>\n<function=",
    end="",
    arguments=tags("\n<parameter=", ">", "</parameter>", "\n</function>\n</seed:tool_call>"),
)
GLM = ToolFormat(
    names=("glm45", "glm47", "poolside_v1"),
    openings={"<tool_call>": ""},
    middles=("", "\n"),
    joint="\n<tool_call>",
    end="\n",
    arguments=tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n</tool_call>"),
)
MINICPM5 = ToolFormat(
    names=("minicpm5",),
    openings={"<function name=": '"'},
    middles=('">',),
    joint='\n<function name="',
    end="",
    arguments=replace(
        tags('\n<param name="', '">', "</param>", "\n</function>"), wrapper=("<![CDATA[", "]]>")
    ),
)
MINIMAX = ToolFormat(
    names=("minimax_m2",),
    openings={"<minimax:tool_call>": '\n<invoke name="'},
    middles=('">',),
    joint='\n<invoke name="',
    end="\n</minimax:tool_call>",
    arguments=tags('\n<parameter name="', '">', "</parameter>", "\n</invoke>"),
)
GEMMA4 = ToolFormat(
    names=("gemma4",),
    openings={"<|tool_call>": "call:"},
    middles=("",),
    joint="<tool_call|><|tool_call>call:",
    end="<tool_call|>",
    arguments=GEMMA,
)
LFM2 = ToolFormat(
    names=("lfm2",),
    openings={"<|tool_call_start|>": "["},
    middles=("",),
    joint=", ",
    end="]<|tool_call_end|>",
    arguments=PYTHON_CALL,
    hint="List of tools: ",
)
OLMO3 = ToolFormat(
    names=("olmo3",),
    openings={"<function_calls>": ""},
    middles=("",),
    joint="\n",
    end="</function_calls>",
    arguments=PYTHON_CALL,
)
PYTHONIC = ToolFormat(
    names=("pythonic", "llama4_pythonic"),
    openings={"[": "", "<|python_start|>": "["},
    middles=("",),
    joint=", ",
    end="]",
    arguments=PYTHON_CALL,
    follows_text=False,
)

#: Where several fit a template, the first is taken.
TOOL_FORMATS = (
    *(HERMES, MISTRAL, MISTRAL_ARGS, MISTRAL_CALL_ID, LLAMA3, GRANITE, NEMOTRON_JSON, APERTUS),
    *(APRIEL, MINIMAX_M1, FUNCTIONARY, HARMONY),
    *(QWEN_XML, SEED, GLM, MINICPM5, MINIMAX, GEMMA4, LFM2, OLMO3, PYTHONIC),
)


def tool_formats(parser: str) -> list[ToolFormat]:
    """The formats among which the template decides."""
    if named := [form for form in TOOL_FORMATS if parser in ("auto", *form.names)]:
        return named
    known = sorted({name for form in TOOL_FORMATS for name in form.names})
    raise SetupError(
        f"Unknown --tool-call-parser {quoted(parser)}. Choose one of: auto, {', '.join(known)}."
    )
