import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from despina_gateway.api.page.markdown import GrowingMarkdown

PIECES = [
    "\n",
    "\n\n",
    "\r",
    "  ",
    "    ",
    "a",
    "1",
    ". ",
    "- ",
    "> ",
    "```",
    "a|b\n",
    "-|-",
    "=",
    "*",
]


def blocks(text):
    markdown = GrowingMarkdown()
    markdown.add(text)
    return markdown.blocks


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=40))
@example(["a\n\nb\n\n1. a\n\n", "2", ". b"])
@example(["a\u2028b\r\n\r\nc\r\rd\n\ne", "f"])
def test_the_changes_add_up_to_the_whole_text_parsed_at_once(pieces):
    markdown, shown = GrowingMarkdown(), []
    for piece in pieces:
        first = markdown.add(piece)
        shown = shown[:first] + markdown.blocks[first:]
    assert shown == blocks("".join(pieces))


@pytest.mark.parametrize(
    ("text", "children"),
    [
        ("<b onclick=a()>b</b>", ["<b onclick=a()>b</b>"]),
        ("[1]: https://a.example", ["[1]: https://a.example"]),
        ("[a](javascript:b)", ["[a](javascript:b)"]),
        ("[a](/v1/models)", [["span", {}, "a"]]),
        ("![a](https://a.example/b)", [["a", {"href": "https://a.example/b"}, "a"]]),
    ],
)
def test_nothing_is_hidden_run_or_fetched(text, children):
    assert blocks(text) == [["p", {}, *children]]


def test_endless_nesting_is_flattened():
    assert json.dumps(blocks("*" * 4000 + "a" + "*" * 4000)).count("strong") < 40
