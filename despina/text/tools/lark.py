"""Writes a custom tool's Lark grammar as one regular expression.

A model writes the tool's input as a string argument, which most formats escape. llguidance can
follow a pattern through those escapes, and not a grammar. A grammar without nesting is a pattern
exactly. Of one that nests, the pattern holds the sentences up to some depth.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from despina.isolation import stop_unless_wanted
from despina.text.tools.argument_reader import unescaped

_MAX_GRAMMAR_CHARS = 2**16
_MAX_PATTERN_CHARS = 2**17
_MAX_STEPS = 50_000
#: How often a rule may stand inside itself: the most of these that is not too large.
_DEPTHS = (16, 8, 6, 5, 4, 3, 2)

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:{_DECIMAL}(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)"
#: What `%import common.NAME` gives.
_COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[-+]?[0-9]+"},
    **{"DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[-+]?{_FLOAT}"},
    **{"NUMBER": _NUMBER, "SIGNED_NUMBER": f"[-+]?{_NUMBER}"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]"},
    **{"WORD": "[a-zA-Z]+", "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*"},
    **{"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "CR": r"\r", "LF": r"\n"},
    **{"NEWLINE": r"(?:\r?\n)+", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*"},
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}

_TOKEN = re.compile(
    r"""[ \t\r]+|(?://|\#).*|(?P<word>"(?:[^"\\\n]|\\.)*+"i?|/(?:[^/\\\n]|\\.)++/[imsux]*
    |%?\w+|->|\.\.|\n|.)""",
    re.VERBOSE,
)


class GrammarError(Exception):
    """Its message says what is wrong, in a clause."""


class _TooLarge(Exception):
    pass


class _Item(NamedTuple):
    #: A name, a terminal's pattern, or a group.
    name: str = ""
    pattern: str = ""
    group: "_Choice | None" = None
    repeat: str = ""


_Choice = list[list[_Item]]


def as_pattern(grammar: str) -> str:
    if len(grammar) > _MAX_GRAMMAR_CHARS:
        raise GrammarError(f"it has more than {_MAX_GRAMMAR_CHARS:,} characters")
    try:
        parser = _Parser(grammar)
    except RecursionError:
        raise GrammarError("its brackets are nested too deeply") from None
    for depth in _DEPTHS:
        stop_unless_wanted()
        try:
            pattern = _Writer(parser.rules, parser.ignored, depth).start()
        except (_TooLarge, RecursionError):
            continue
        if pattern is None:
            raise GrammarError("no text can satisfy it")
        return pattern
    raise GrammarError("its rules nest in too many ways")


class _Parser:
    def __init__(self, grammar: str) -> None:
        self.rules: dict[str, _Choice] = {}
        self.ignored: _Choice = []
        words = [found["word"] for found in _TOKEN.finditer(f"{grammar}\n") if found["word"]]
        #: Reversed. A line that begins with `|` goes on with the one before.
        self._words: list[str] = []
        for word in reversed(words):
            if not (word == "\n" and self._words[-1:] == ["|"]):
                self._words.append(word)
        while self._words:
            if not self._skip("\n"):
                self._statement()
                self._expect("\n")

    def _statement(self) -> None:
        if self._skip("%import"):
            self._import()
        elif self._skip("%ignore"):
            self.ignored += self._choice()
        else:
            self._skip("?", "!")
            name = self._expect(r"\w+")
            if self._skip("."):
                self._expect(r"\d+")  # A priority chooses among parses, and allows no more texts.
            self._expect(":")
            self.rules[name] = self._choice()

    def _import(self) -> None:
        self._expect("common")
        if self._skip("."):
            name = self._expect(r"\w+")
            imported = {self._expect(r"\w+") if self._skip("->") else name: name}
        else:
            self._expect(r"\(")
            imported = {}
            while not self._skip(")"):
                name = self._expect(r"\w+")
                imported[name] = name
                self._skip(",")
        for alias, name in imported.items():
            if name not in _COMMON:
                raise GrammarError(f"there is no common.{name}")
            self.rules[alias] = [[_Item(pattern=_COMMON[name])]]

    def _choice(self) -> _Choice:
        choice: _Choice = [[]]
        while self._words[-1] not in ("\n", ")", "]"):
            if self._skip("|"):
                choice.append([])
            elif self._skip("->"):
                self._expect(r"\w+")
            else:
                choice[-1].append(self._repeated(self._atom()))
        return choice

    def _atom(self) -> _Item:
        word = self._expect(r'[(\[]|\w+|".*"i?|/.+/\w*')
        if word in ("(", "["):
            group = self._choice()
            self._expect(r"\)" if word == "(" else r"\]")
            return _Item(group=group if word == "(" else [*group, []])
        if word[0] == "/":
            pattern, _, flags = word[1:].rpartition("/")
            return _Item(pattern=f"(?{flags}:{pattern})")
        if word[0] != '"':
            return _Item(name=word)
        if self._skip(".."):
            last = self._expect('".+"')
            return _Item(pattern=f"[{_literal(word)}-{_literal(last)}]")
        return _Item(pattern=f"(?i:{_literal(word)})" if word[-1] == "i" else _literal(word))

    def _repeated(self, item: _Item) -> _Item:
        if self._skip("~"):
            least = self._expect(r"\d+")
            most = self._expect(r"\d+") if self._skip("..") else least
            return item._replace(repeat=f"{{{least},{most}}}")
        if self._skip("{"):
            counts = ""
            while not self._skip("}"):
                counts += self._expect(r"\d+|,")
            return item._replace(repeat=f"{{{'0' * counts.startswith(',')}{counts}}}")
        return item._replace(repeat=self._skip("?", "*", "+"))

    def _skip(self, *words: str) -> str:
        return self._words.pop() if self._words[-1] in words else ""

    def _expect(self, pattern: str) -> str:
        if not re.fullmatch(pattern, word := self._words.pop()):
            place = "the end of a line" if word == "\n" else repr(word[:40])
            raise GrammarError(f"it cannot be read at {place}")
        return word


def _literal(word: str) -> str:
    """As in Lark, an unknown escape keeps its backslash."""
    return re.escape(unescaped(word.removesuffix("i")[1:-1]))


class _Writer:
    """Each method gives a pattern, or None where only deeper nesting could give a sentence."""

    def __init__(self, rules: dict[str, _Choice], ignored: _Choice, depth: int) -> None:
        self._rules = rules
        self._depth = depth
        self._open: Counter[str] = Counter()
        self._steps_left = _MAX_STEPS
        self._gap = ""
        if ignored:
            self._gap = f"{self._choice(ignored, in_terminal=True)}*"

    def start(self) -> str | None:
        pattern = self._rule("start", in_terminal=False)
        return None if pattern is None else self._gap + pattern

    def _rule(self, name: str, in_terminal: bool) -> str | None:
        if name not in self._rules:
            raise GrammarError(f"{name[:40]!r} is not defined")
        if self._open[name] > self._depth:
            return None
        # A rule that begins or ends with itself is a loop, and not nesting.
        own, before, cores, after = [_Item(name=name)], [], [], []
        for items in self._rules[name]:
            if items[:1] == own:
                after.append(items[1:])
            elif items[-1:] == own:
                before.append(items[:-1])
            else:
                cores.append(items)
        self._open[name] += 1
        first, core, last = (self._choice(each, in_terminal) for each in (before, cores, after))
        self._open[name] -= 1
        return core and f"{f'{first}*' if first else ''}{core}{f'{last}*' if last else ''}"

    def _choice(self, choice: _Choice, in_terminal: bool) -> str | None:
        runs = ([self._item(item, in_terminal) for item in items] for items in choice)
        ways = [_joined("", filter(None, run)) for run in runs if None not in run]
        return f"(?:{_joined('|', ways)})" if ways else None

    def _item(self, item: _Item, in_terminal: bool) -> str | None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _TooLarge
        is_terminal = item.group is None and (not item.name or item.name.isupper())
        if item.group is not None:
            pattern = self._choice(item.group, in_terminal)
        else:
            pattern = self._rule(item.name, is_terminal) if item.name else item.pattern
        if pattern is None:
            return "" if item.repeat.startswith(("?", "*", "{0")) else None
        if is_terminal and not in_terminal:
            pattern += self._gap
        return f"(?:{pattern}){item.repeat}" if item.repeat else pattern


def _joined(separator: str, patterns: Iterable[str]) -> str:
    parts = list(patterns)
    if sum(map(len, parts)) > _MAX_PATTERN_CHARS:
        raise _TooLarge
    return separator.join(parts)
