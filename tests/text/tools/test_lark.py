import json
import re

import pytest

from despina.errors import RequestError
from despina.text.tools.lark import as_pattern
from despina_gateway.translation.tools import CustomFormat, custom_function
from tests.support.text import allows, babble, byte_ids, prepare, prompt_text, read, text_model
from tests.support.text_cases import HERMES
from tests.support.tool_templates import TEMPLATES

#: With all that Codex's grammar for `apply_patch` uses.
PATCH = r"""
start: "*** Begin Patch" LF edit+ "*** End Patch" LF?  // A comment.
edit: "*** Add File: " path LF ("+" /(.*)/ LF)+ -> add
    | "*** Delete File: " path LF
path: /(.+)/
%import common.LF
"""
GOOD_PATCH = '*** Begin Patch\n*** Add File: a b.py\n+print("é\\n\t")\n+\n*** End Patch\n'
SUMS = """
?start: sum
sum: sum ("+" | "-") atom | atom
atom: NUMBER | "(" sum ")"
%import common (NUMBER, WS)
%ignore WS
"""


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (PATCH, [GOOD_PATCH], ["*** Begin Patch\n*** End Patch", GOOD_PATCH.replace("+", "")]),
        (SUMS, ["1", " (1 + (2.5-3)) ", "+".join("1" * 99), "((((1))))"], ["(1", "1 2", "1+"]),
        ('start: "a".."c"~2..3 ["x"i] /\\// "\\"\\d"', ['ab/"\\d', 'abcX/"\\d'], ['a/"\\d']),
        ('start: A{2} start |\nA.2: "a" B\nB: /b/i', ["", "abaBabab"], ["ab"]),
    ],
)
def test_the_pattern_has_the_grammars_sentences(grammar, good, bad):
    assert [text for text in good + bad if re.fullmatch(as_pattern(grammar), text)] == good


def tools(definition, syntax="lark"):
    form = CustomFormat(type="grammar", syntax=syntax, definition=definition)
    return [{"function": custom_function("run", None, form)}]


@pytest.mark.parametrize("template", [HERMES, *TEMPLATES.values()], ids=["hermes", *TEMPLATES])
def test_a_custom_tools_input_is_held_to_its_grammar_in_every_format(template):
    model = text_model("tagged", template, reasoning_parser="none")

    def is_allowed(grammar, text):
        call = model.traits.tool_format.write([("run", {"input": text})])
        prompt = prepare(model, tools=tools(grammar))
        assert json.loads(read(prompt, byte_ids(call)).calls[0][1]) == {"input": text}
        return allows(model, prompt, call)

    assert is_allowed(PATCH, GOOD_PATCH) and not is_allowed(PATCH, GOOD_PATCH.replace("+", ""))
    assert is_allowed(SUMS, "(1 +\n2)") and not is_allowed(SUMS, "(1 +\n2")
    forced = prepare(model, tools=tools(r'^[a"]{2}\n\d$', "regex"), tool_choice="required")
    for seed in range(3):
        arguments = read(forced, babble(model, forced, seed)).calls[0][1]
        assert re.fullmatch(r'[a"]{2}\n\d', json.loads(arguments)["input"])


def test_the_model_is_shown_the_grammar_as_it_was_written():
    text = prompt_text(text_model("tagged", HERMES), tools=tools('start: "a"+'))
    assert text.count("start: ") == 1 and "(?:" not in text


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["start: other"], "'other' is not defined"),
        (['start: ("a"'], "cannot be read at the end of a line"),
        (["start: %json {}"], "cannot be read at '%json'"),
        (["%import os.path"], "cannot be read at 'os'"),
        (['start: "(" start ")"'], "no text can satisfy it"),
        (['start: "a" | "(" ' + "start " * 99 + '")"'], "nest in too many ways"),
        (["start: /(?=a)/"], "cannot be enforced"),
        (["(a", "regex"], "cannot be enforced"),
    ],
)
def test_a_grammar_that_cannot_be_held_is_refused(arguments, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        prepare(text_model("tagged", HERMES), tools=tools(*arguments))
    assert refusal.value.param == "tools"
