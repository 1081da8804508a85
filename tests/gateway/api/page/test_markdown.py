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
    "\\[\n",
    "\\]",
    "$$",
    "a|b|c\n",
    "python\n",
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
        ("[a](/v1/models)", ["[a](/v1/models)"]),
        ("![a](https://a.example/b)", [["a", {"href": "https://a.example/b"}, "a"]]),
    ],
)
def test_nothing_is_hidden_run_or_fetched(text, children):
    assert blocks(text) == [["p", {}, *children]]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "x**2 + y**2, (a+b)*(c+d)*e, v[i]*w[i]*3 and π*r*r",
        "Pass *args to get a*b, or match src/*.py and lib/*.js",
        "The pattern .*x.* finds it",
        'Type "*" or "*", as in count(*) and sum(*)',
        "__init__ runs if __name__ is __main__",
        r"C:\Users\me\.config\_old\*.txt and \\server\share\#1",
        r"C:\_build, C:\Program Files\$Data and D:" + "\\",
        r"\(x^2\), \[ a *b* c \], $f _x_ \\ \{g\}$ and \d+\.\d+",
        "Write &lt; for <, and std::<ab::c>",
        "calls[0](event), a[b[0]]() and [&]() {}",
        "1945.",
        "7)",
        "-",
        ">",
    ],
)
def test_a_mark_that_is_meant_as_text_is_shown(text):
    assert blocks(text) == [["p", {}, text]]


@pytest.mark.parametrize(
    ("text", "children"),
    [
        ("a *b*, (_c_)", ["a ", ["em", {}, "b"], ", (", ["em", {}, "c"], ")"]),
        ("**S**mart", [["strong", {}, "S"], "mart"]),
        ("这是**重点**啊", ["这是", ["strong", {}, "重点"], "啊"]),
        ("**2*3*4**", [["strong", {}, "2*3*4"]]),
        ("$5 or *more*, up to $9", ["$5 or ", ["em", {}, "more"], ", up to $9"]),
        (r"a\_b\_c costs \$5 \*", ["a_b_c costs $5 *"]),
        ("$a `b$`", ["$a ", ["code", {}, "b$"]]),
    ],
)
def test_a_mark_that_is_meant_as_one_still_works(text, children):
    [[_, _, *shown]] = blocks(text)
    assert list(filter(None, shown)) == children


def text_of(tree):
    return tree if isinstance(tree, str) else "".join(map(text_of, tree[2:]))


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"xy*_\\[]()<>|$&;:!#- \n", "\n-|-\n", "]("]), max_size=25))
@example(["x|x\n-|-\nx|`y || y`"])
def test_no_letter_is_lost(pieces):
    shown = "".join(map(text_of, blocks(text := "".join(pieces))))
    assert list(filter(str.isalpha, shown)) == list(filter(str.isalpha, text))


def test_a_list_keeps_its_numbers():
    items = [["li", {"value": 1945}, "a"], ["li", {"value": 3}, "b"]]
    assert blocks("1945. a\n3. b") == [["ol", {}, *items]]


@pytest.mark.parametrize(
    "formula",
    [
        "\\[\nx\n- y \\\\\n=\nz\n\\]",
        "$$\n+ a_1\n$$",
        "\\[ x\n=\ny \\]",
        "\\begin{align}\n- *a*\n\\end{align}",
    ],
)
def test_a_formula_on_its_own_lines_is_shown_as_written(formula):
    assert list(map(text_of, blocks(f"So:\n{formula}\nDone."))) == ["So:", formula, "Done."]


def test_a_formula_within_a_line_is_shown_as_written():
    line = r"So \( *a* \_ b \) and $$ *a* \_ b $$ and $a *b* c$."
    assert blocks(line) == [["p", {}, line]]


def test_code_is_coloured_whole_once_it_has_ended():
    code = 'def f():\n    """' + "\nif" * 30 + '"""  # a'
    [[_, _, *pieces]] = blocks(f"```Py\n{code}\n```")
    assert [(piece[1]["class"], piece[2]) for piece in pieces if isinstance(piece, list)] == [
        ("keyword", "def"),
        ("name", "f"),
        ("string", code[13:-5]),
        ("comment", "# a"),
    ]


@given(
    st.sampled_from(["python", "c", "html", "yaml", "sh", "php", "json", "unknown"]),
    st.text("ab\"'#/*<>{}: \t\n\x0c\ufeff😀", min_size=1),
    st.sampled_from(["", "```"]),
)
def test_colouring_changes_no_character(language, code, ending):
    assert list(map(text_of, blocks(f"```{language}\n{code}\n{ending}"))) == [code]


def test_endless_code_is_left_plain():
    code = "if a: b\n" * 4000 + "c"
    assert blocks(f"```python\n{code}") == [["pre", {"language": "python"}, code]]


def test_endless_nesting_is_flattened():
    assert json.dumps(blocks("*" * 4000 + "a" + "*" * 4000)).count("strong") < 40
