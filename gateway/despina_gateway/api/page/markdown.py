"""A reply's Markdown as trees, from which the page makes elements without parsing any HTML."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from markdown_it.token import Token

from despina_gateway.api.page.colouring import coloured
from despina_gateway.api.page.dialect import LINK_SCHEMES, parse

#: `[tag, attributes, *children]`. A child is another element, or text.
Element = list[Any]

#: Emphasis can be nested without end, but JSON cannot.
_MAX_DEPTH = 32
#: More text can change the last block, and can join it to the one before.
_NUM_OPEN_BLOCKS = 2


class GrowingMarkdown:
    """A text that arrives in pieces. Only its last blocks are parsed again."""

    def __init__(self) -> None:
        self.blocks: list[Element] = []
        self._num_settled = 0
        self._open_text = ""

    def add(self, text: str) -> int:
        """Returns how many of the blocks at the start have not changed."""
        self._open_text += text
        tokens = parse(self._open_text)
        num_same, old = self._num_settled, self.blocks
        self.blocks = old[:num_same] + _elements(tokens)
        while num_same < min(len(old), len(self.blocks)) and old[num_same] == self.blocks[num_same]:
            num_same += 1

        first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
        if len(first_lines) > _NUM_OPEN_BLOCKS:
            # Unlike `str.splitlines`, this ends lines just where Markdown does.
            lines = io.StringIO(self._open_text, newline="").readlines()
            self._open_text = "".join(lines[first_lines[-_NUM_OPEN_BLOCKS] :])
            self._num_settled = len(self.blocks) - _NUM_OPEN_BLOCKS
        return num_same


def _elements(tokens: list[Token]) -> list[Element]:
    parents: list[Element] = [[]]
    for token in _flattened(tokens):
        if token.nesting == 0:
            parents[-1].append(_leaf(token))
        elif token.nesting < 0:
            parents.pop()
        elif len(parents) > _MAX_DEPTH:
            parents.append(parents[-1])
        else:
            parents[-1].append(element := _opened(token))
            parents.append(element)
    return parents[0]


def _flattened(tokens: Iterable[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.type == "inline":
            yield from token.children or []
        elif not token.hidden:
            yield token


def _opened(token: Token) -> Element:
    if token.tag == "li" and token.info:  # Its number as written: a list may count down.
        return ["li", {"value": int(token.info)}]
    match token.attrs:
        case {"href": str(address)}:
            return _link(address)
        case {"style": str(style)}:
            return [token.tag, {"align": style.removeprefix("text-align:")}]
    return [token.tag, {}]


def _leaf(token: Token) -> Element | str:
    match token.type:
        case "fence" | "code_block":
            return _code(token)
        case "code_inline":
            return ["code", {}, token.content]
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
        case "image":  # Showing it would tell its host whatever the model put in the address.
            return [*_link(str(token.attrs["src"])), token.content or "picture"]
    return token.content


def _code(token: Token) -> Element:
    language, code = token.info.strip().partition(" ")[0], token.content.removesuffix("\n")
    first_line, end_line = token.map or (0, 0)
    has_both_fences = end_line - first_line == code.count("\n") + 3
    pieces = coloured(code, language, is_growing=not has_both_fences)
    spans = (["span", {"class": colour}, text] if colour else text for text, colour in pieces)
    return ["pre", {"language": language}, *spans]


def _link(address: str) -> Element:
    return ["a", {"href": address}] if address.lower().startswith(LINK_SCHEMES) else ["span", {}]
