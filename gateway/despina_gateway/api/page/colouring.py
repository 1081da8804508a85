"""Code cut into pieces, each with the name of its colour in page.css."""

import functools
from itertools import groupby

from pygments import token
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name

#: Text and its colour, which is empty for plain text.
Piece = tuple[str, str]

#: Lexers run on the event loop, so only well-tried ones are used, and not on endless code.
_MAX_CHARS = 30_000
_LANGUAGES = """
    bash batch c cpp csharp css dart diff docker go haskell html ini java javascript json jsx julia
    kotlin lua make matlab perl php powershell python r ruby rust scala sql swift tex toml tsx
    typescript xml yaml
"""
_NAMES = {
    name
    for _, names, *_ in get_all_lexers(plugins=False)
    if not set(names).isdisjoint(_LANGUAGES.split())
    for name in names
}
_COLOURS = {
    "comment": (token.Comment,),
    "keyword": (token.Keyword, token.Operator.Word, token.Name.Tag, token.Generic.Deleted),
    "string": (token.String, token.Generic.Inserted),
    "number": (token.Number, token.Name.Attribute, token.Name.Builtin),
    "name": (token.Name.Function, token.Name.Class, token.Name.Decorator),
}
_LINES_AT_A_TIME = 20


def coloured(code: str, language: str, is_growing: bool) -> list[Piece]:
    """Code that still grows is read in parts, so that each token costs only the last of them.

    A string that spans two parts may have the wrong colour until the code is whole.
    """
    language = language.lower()
    if language not in _NAMES or len(code) > _MAX_CHARS:
        return [(code, "")]
    lines = code.splitlines(keepends=True)
    step = _LINES_AT_A_TIME if is_growing else len(lines) + 1
    parts = ("".join(lines[first : first + step]) for first in range(0, len(lines), step))
    return [piece for part in parts for piece in _pieces(part, language)]


@functools.lru_cache(maxsize=256)
def _pieces(code: str, language: str) -> list[Piece]:
    # Many lexers know a comment only by the end of its line.
    tokens = _lexer(language).get_tokens_unprocessed(code + "\n")
    pieces, start = [], 0
    for colour, run in groupby(tokens, lambda each: _colour(each[1])):
        stop = start + sum(len(text) for *_, text in run)
        pieces.append((code[start:stop], colour))
        start = stop
    return [piece for piece in [*pieces, (code[start:], "")] if piece[0]]


@functools.cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, startinline=True)  # PHP without its opening tag


@functools.cache
def _colour(kind: token._TokenType) -> str:
    lineage = set(kind.split())
    return next((name for name, kinds in _COLOURS.items() if lineage.intersection(kinds)), "")
