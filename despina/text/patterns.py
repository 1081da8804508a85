"""Writes patterns that Python and llguidance read alike, and terminals of llguidance's Lark."""

import json
import re
from collections.abc import Iterable

from llguidance import regex_to_lark

#: JSON's whitespace.
SPACE = r"[ \t\r\n]"

#: Free text need not be valid UTF-8: a budget may end a thought in the middle of a character.
#: The byte FF is how llguidance marks a special token.
ANYTHING = r"/(?-u:[\x00-\xFE]*)/"


def loosely(text: str) -> str:
    """A pattern for the text in which each space or newline is optional."""
    return f"{SPACE}?".join(map(re.escape, re.split("[ \n]", text)))


def squeezed(text: str) -> str:
    return "".join(text.split())


def one_of(words: Iterable[str]) -> str:
    """A pattern for any of the words, the longest first."""
    return f"(?:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})"


def lark_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def lark_regex(pattern: str, ascii_classes: str = "") -> str:
    """It matches whole characters, even in a grammar that allows broken ones elsewhere."""
    return f"/(?u){regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'


def lark_without(pattern: str) -> str:
    """Any text in which the pattern does not occur."""
    return f"~({ANYTHING} {lark_regex(pattern)} {ANYTHING})"
