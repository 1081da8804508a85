"""The ways to write a call's arguments. `argument_grammar` and `argument_reader` follow them."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

#: A key that needs no quotes, where keys may go without.
BARE_KEY = r"""[^ \t\r\n:=,(){}\[\]<"'][^\r\n:=,(){}\[\]<"']*"""
#: A quote between a letter and one of these is an apostrophe.
CONTRACTION = "(?:s|t|d|m|re|ll|ve)"
#: Models mix JSON's words with Python's, and so do their templates.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false"}
WORDS |= {"null": "null", "None": "null"}


@dataclass(frozen=True)
class Syntax:
    """An object is: open, (before_key, KEY, after_key, VALUE, after_value) with separators, close.

    The model may leave out each space and newline, except a newline that ends one of the parts.
    """

    open: str = "{"
    before_key: str = ""
    after_key: str = ": "
    after_value: str = ""
    separator: str = ", "
    close: str = "}"
    has_bare_keys: bool = False
    #: With none, a string is the text up to the next key or the close, and the schema alone tells
    #: it from a number.
    quotes: tuple[str, ...] = ('"',)
    escapes: Literal["json", "python"] | None = "json"
    #: If there are any, an unescaped quote ends a string only before one of these characters.
    string_followers: str = ""
    #: What a string with no quotes may be wrapped in.
    wrapper: tuple[str, str] | None = None
    #: The syntax of the lists and objects inside, if it is another.
    inner: "Syntax | None" = None

    @property
    def nested(self) -> "Syntax":
        return self.inner or self

    @property
    def parts(self) -> tuple[str, ...]:
        around_values = (self.after_key, *self.quotes, self.after_value, self.separator)
        return (self.open, self.before_key, *around_values, self.close)

    @property
    def before_next_key(self) -> list[str]:
        """The spellings of all that stands between a value and the next key."""
        return spellings(self.after_value, self.separator, self.before_key)

    @property
    def after_last_value(self) -> list[str]:
        return spellings(self.after_value, self.close)

    def quoted(self, text: str) -> list[str]:
        """The usual spellings of a string."""
        if not self.escapes:
            return [quote + text + quote for quote in self.quotes] or [text]
        double = json.dumps(text, ensure_ascii=False)
        single = double[1:-1].replace('\\"', '"').replace("'", "\\'")
        return [double if quote == '"' else f"'{single}'" for quote in self.quotes]

    def keys(self, name: str) -> list[str]:
        return [name] if self.has_bare_keys and re.fullmatch(BARE_KEY, name) else self.quoted(name)

    def write(self, value: Any) -> str:
        match value:
            case str():
                return self.quoted(value)[0]
            case list():
                return f"[{self.separator.join(map(self.write, value))}]"
            case dict():
                members = (self._write_member(*member) for member in value.items())
                return self.open + self.separator.join(members) + self.close
        return repr(value) if self.escapes == "python" else json.dumps(value)

    def _write_member(self, name: str, value: Any) -> str:
        if isinstance(value, str):
            text = self.write(value)
        else:
            text = (self.nested if self.quotes else JSON).write(value)
        return self.before_key + self.keys(name)[0] + self.after_key + text + self.after_value


def spellings(*parts: str) -> list[str]:
    """Each way to write these parts of a `Syntax` in a row."""
    choices: list[tuple[str, ...]] = []
    for part in parts:
        body = part.removesuffix("\n")
        choices += [(char, "") if char in " \n" else (char,) for char in body]
        choices.append((part[len(body) :],))
    return ["".join(chars) for chars in product(*choices)]


JSON = Syntax()
PYTHON_VALUES = Syntax(quotes=('"', "'"), escapes="python")
#: LFM's template does not escape the quotes in a string, and so the model may not.
PYTHON_CALL = replace(
    PYTHON_VALUES,
    open="(",
    after_key="=",
    close=")",
    has_bare_keys=True,
    string_followers=",)",
    inner=PYTHON_VALUES,
)
GEMMA = Syntax(has_bare_keys=True, quotes=('<|"|>',), escapes=None, string_followers=",:]}")


def tags(before_key: str, after_key: str, after_value: str, close: str) -> Syntax:
    """Arguments as XML parameters."""
    return Syntax(
        "", before_key, after_key, after_value, "", close, True, (), None, inner=PYTHON_VALUES
    )
