"""Turns a call's arguments into JSON as they arrive. The grammar keeps them well formed.

Each method that reads is a generator, which yields when it needs more text.
"""

import json
import re
import string
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TypeVar

from despina.text.patterns import SPACE, one_of
from despina.text.stops import Words
from despina.text.tools.syntax import BARE_KEY, CONTRACTION, JSON, WORDS, Syntax, spellings

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\(?:(x{_HEX}{{2}}|u{_HEX}{{4}}|U00(?:0{_HEX}|10){_HEX}{{4}})|(?![xuU]{_HEX}*\Z)(.))"
_ESCAPED = dict(zip("nrtbfav\\'\"/\n", [*"\n\r\t\b\f\a\v\\'\"/", ""], strict=True))
_SCALAR = rf"{one_of(WORDS)}|[-0-9][-+.0-9eE]*(?=[^-+.0-9eE])"
#: No number, boolean or null is longer, with the tags that follow it.
_MAX_SCALAR_CHARS = 100
_TYPES = {bool: {"boolean"}, type(None): {"null"}, list: {"array"}, dict: {"object"}}
_TYPES |= {int: {"integer", "number"}, float: {"number"}, str: set()}


class ArgumentReader:
    """`text` is what has arrived and is not yet read, and `output` is the JSON made so far."""

    def __init__(self, text: str = "") -> None:
        self.text = text
        self.output = ""

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def expect(self, pattern: str) -> Reading[re.Match[str]]:
        while not (found := re.match(pattern, self.text, re.DOTALL)):
            yield
        self.take(found.end())
        return found

    def object(self, syntax: Syntax, types_of: Callable[[str], set[str]] = set) -> Reading[None]:
        """`types_of` gives an argument's JSON types, for a syntax whose strings have no quotes."""
        if syntax is JSON:
            return (yield from self._json_object())
        close = f"(?P<close>{one_of(spellings(syntax.close))})"
        key = one_of(spellings(syntax.before_key)) + _key_pattern(syntax)
        key += one_of(spellings(syntax.after_key))
        first = f"{re.escape(syntax.open)}(?:{close}|{key})"
        later = f"{one_of(spellings(syntax.after_value))}"
        later += f"(?:{close}|{one_of(spellings(syntax.separator))}{key})"

        found = yield from self.expect(first)
        self.output += "{"
        while not found["close"]:
            name = _key_name(found["key"], syntax)
            self.output += f'"{_in_json(name)}": '
            yield from self._value(syntax) if syntax.quotes else self._text(syntax, types_of(name))
            found = yield from self.expect(later)
            self.output += "" if found["close"] else ", "
        self.output += "}"

    def _json_object(self) -> Reading[None]:
        depth, in_string = 0, False
        while True:
            piece = (yield from self.expect(r'\\.|[^\\"{}]+|["{}]'))[0]
            self.output += piece
            in_string ^= piece == '"'
            depth += 0 if in_string else (piece == "{") - (piece == "}")
            if not depth:
                return

    def _value(self, syntax: Syntax) -> Reading[None]:
        starts = rf"({one_of(syntax.quotes)})|({_SCALAR})|(\[)|(?=\{{)"
        quote, scalar, bracket = (yield from self.expect(f"{SPACE}*(?:{starts})")).groups()
        if scalar:
            self.output += WORDS.get(scalar, scalar)
        elif quote:
            self.output += '"'
            if syntax.escapes:
                yield from self._escaped_string(quote, syntax.string_followers)
            else:
                yield from self._up_to(Words(quote + each for each in syntax.string_followers))
                self.take(len(quote))
            self.output += '"'
        elif bracket:
            yield from self._list(syntax.nested)
        else:
            yield from self.object(syntax.nested)

    def _list(self, syntax: Syntax) -> Reading[None]:
        self.output += "["
        found = yield from self.expect(r"\]|(?=.)")
        while found[0] != "]":
            yield from self._value(syntax)
            found = yield from self.expect(r"[,\]]")
            self.output += ", " if found[0] == "," else ""
        self.output += "]"

    def _escaped_string(self, quote: str, followers: str) -> Reading[None]:
        """With `followers`, it may hold apostrophes and pairs of quotes that are not escaped."""
        in_pair = after_letter = False
        while True:
            found = yield from self.expect(rf"{_ESCAPE}|[^\\{quote}]+|{quote}")
            if found[0] == quote and not in_pair:
                while followers and re.fullmatch("[a-z]{0,2}", self.text):
                    yield
                if not followers or self.text[0] in followers:
                    return
                in_pair = not (after_letter and re.match(CONTRACTION, self.text))
            elif found[0] == quote:
                in_pair = False
            after_letter = not found.lastindex and found[0][-1] in string.ascii_letters
            self.output += _in_json(_unescape(found) if found.lastindex else found[0])

    def _text(self, syntax: Syntax, types: set[str]) -> Reading[None]:
        """A value with no quotes. It is a string, unless it spells one of its other types."""
        if types and "string" not in types:
            return (yield from self._value(syntax.nested))
        endings = [*syntax.before_next_key, *syntax.after_last_value]
        start, end = syntax.wrapper or ("", "")
        while len(self.text) < len(start) and start.startswith(self.text):
            yield
        if start and self.text.startswith(start):
            self.take(len(start))
        else:
            end = ""
            if types - {"string"} and (yield from self._other_type(syntax, types, Words(endings))):
                return None
        self.output += '"'
        yield from self._up_to(Words(end + each for each in endings))
        self.take(len(end))
        self.output += '"'
        return None

    def _other_type(self, syntax: Syntax, types: set[str], endings: Words) -> Reading[bool]:
        while not (ending := endings.find(self.text)):
            if len(self.text) > _MAX_SCALAR_CHARS and not self.text.startswith(("[", "{")):
                return False
            yield
        whole = ArgumentReader(self.text[: ending.start] + "\0")
        with suppress(ValueError, RecursionError):
            needs_more = any(True for _ in whole._value(syntax.nested))
            is_whole = not needs_more and whole.text == "\0"
            if is_whole and types & _TYPES[type(json.loads(whole.output))]:
                self.take(ending.start)
                self.output += whole.output
                return True
        return False

    def _up_to(self, endings: Words) -> Reading[None]:
        """Passes a string's text on, and holds back only what may begin an ending."""
        while not (ending := endings.find(self.text)):
            self.output += _in_json(self.take(endings.undecided_from(self.text)))
            yield
        self.output += _in_json(self.take(ending.start))


def _key_pattern(syntax: Syntax) -> str:
    inside = r"(?:[^\\]|\\.)*?" if syntax.escapes else ".*?"
    ways = [re.escape(quote) + inside + re.escape(quote) for quote in syntax.quotes]
    if syntax.has_bare_keys:
        ways.append(BARE_KEY if syntax.quotes else ".*?")
    return f"(?P<key>{'|'.join(ways)})"


def _key_name(key: str, syntax: Syntax) -> str:
    for quote in syntax.quotes:
        if key.startswith(quote):
            name = key[len(quote) : -len(quote)]
            return unescaped(name) if syntax.escapes else name
    return key


def unescaped(text: str) -> str:
    return re.sub(_ESCAPE, _unescape, text)


def _unescape(escape: re.Match[str]) -> str:
    """As in Python, an unknown escape keeps its backslash."""
    return chr(int(escape[1][1:], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[0])


def _in_json(text: str) -> str:
    """Each half of a surrogate pair stays an escape, and JSON's readers join them."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
