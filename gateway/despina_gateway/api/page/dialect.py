"""Markdown as models write it. They escape little, so a mark that may be text stays text."""

import re

from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline

LINK_SCHEMES = ("http://", "https://", "mailto:")

_VERBATIM = re.compile(
    r"""
      \\\( [^`]{1,400}? \\\) | \\\[ [^`]{1,400}? \\\]     # formulas
    | \$\$ [^$`]{1,400} \$\$
    | \$ (?!\s) [^$`\n]{1,400} (?<!\s) \$ (?!\d)          # but not two prices
    | __+                                                 # __init__
    | (?<=") \* (?=") | (?<=') \* (?=') | (?<=\() \* (?=\))
    | (?<=[A-Za-z0-9\])]) \[ | !? \[ [^][]* \] \( \s* \)  # calls[0](), which is no link
    """,
    re.VERBOSE,
)
#: What models do escape. Before anything else, a backslash is meant.
_ESCAPES = (r"\*", r"\_", r"\`", r"\$", r"\#", r"\|")
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\|\\[A-Za-z0-9]+\\")
_MAX_PATH_CHARS = 260
#: After these, as after a letter, a star is an operator or a wildcard.
_OPERAND_ENDS = frozenset(")]}/\\.^%")
_LONE_MARKER = re.compile(r"\d+[.)]|[-+*>]|#+")
#: A line that opens a formula, and does not close it.
_FORMULA_START = re.compile(r"\\\[(?!.*\\\])|\$\$(?!.*\$)|\\begin\{(?!.*\\end\{)")
_FORMULA_ENDS = {r"\[": r"\]", "$$": "$$", r"\begin{": r"\end{"}


def _verbatim(state: StateInline, silent: bool) -> bool:
    if not (found := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += found[0]
    state.pos = found.end()
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    source, at = state.src, state.pos
    return (
        source.startswith(_ESCAPES, at)
        and not _WINDOWS_PATH.search(source, max(0, at - _MAX_PATH_CHARS), at + 1)
        and rules_inline.escape(state, silent)
    )


def _emphasis(state: StateInline, silent: bool) -> bool:
    """None starts inside a word, so 2*3*4 is a product."""
    start, num_earlier = state.pos, len(state.delimiters)
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start], state.src[state.pos : state.pos + 1]
    for mark in state.delimiters[num_earlier:]:
        mark.open &= not (_is_in_word(before) or before in _OPERAND_ENDS)
        mark.close &= mark.length > 1 or not (_is_in_word(after) or before == "/")
    return True


def _is_in_word(character: str) -> bool:
    """Not so in a script without capitals, such as Chinese, which may have no spaces either."""
    return character.isdigit() or character.lower() != character.upper()


def _lone_marker(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """The reply "1945." is no empty list."""
    is_alone = _LONE_MARKER.fullmatch(getLine(state, start).strip())
    return bool(is_alone) and rules_block.paragraph(state, start, end, silent)


def _formula(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """One on lines of its own is shown as code, since they may begin with a minus."""
    if not (opening := _FORMULA_START.match(getLine(state, start))):
        return False
    if silent:
        return True
    stop = start + 1
    while stop < end and not state.isEmpty(stop) and state.sCount[stop] >= state.blkIndent:
        stop += 1
        if _FORMULA_ENDS[opening[0]] in getLine(state, stop - 1):
            break
    token = state.push("code_block", "code", 0)
    token.info, token.map = "latex", [start, stop]
    token.content = state.getLines(start, stop, state.sCount[start], True)
    state.line = stop
    return True


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Markdown drops the cells that a row has too many. Such a table stays text."""
    num_earlier = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    lines = range(start, start if silent else state.line)
    widths = [len(escapedSplit(getLine(state, line).strip().strip("|"))) for line in lines]
    if widths and max(widths) > widths[1]:
        del state.tokens[num_earlier:]
        state.line = start
        return False
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        # HTML stays text. So do "&lt;", and "[1]: address", which Markdown would hide.
        super().__init__("js-default", {"html": False})
        self.disable(["entity", "reference"])
        self.inline.ruler.before("escape", "verbatim", _verbatim)
        self.inline.ruler.at("escape", _escape)
        self.inline.ruler.at("emphasis", _emphasis)
        self.block.ruler.at("table", _table, {"alt": ["paragraph"]})
        self.block.ruler.after("fence", "formula", _formula, {"alt": ["paragraph"]})
        self.block.ruler.after("formula", "lone_marker", _lone_marker)

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(LINK_SCHEMES)


parse = _Parser().parse
