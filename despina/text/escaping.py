"""Keeps users' text from becoming special tokens on its way through a chat template.

Looking for `<|im_end|>` in each message is not enough: a template may trim, cut and join strings,
and so assemble one. Instead the template is run again on text from which no special token can be
built. The special tokens in that rendering are the template's own, and the only ones allowed.
"""

import json
import secrets
from collections.abc import Callable, Collection
from typing import Any

from despina.text.tokenizer import Tokenizer, any_of

Escape = Callable[[str], str]

# Rare ideographs, which `upper`, `trim`, `tojson` and `repr` all leave alone.
_FIRST_HALVES = range(0x3400, 0x4000)
_SECOND_HALVES = range(0x4000, 0x4DB0)


def encode_rendered(
    text: str, render: Callable[[Escape], str], keywords: Collection[str], tokenizer: Tokenizer
) -> list[int]:
    """Encodes `text`, which is what `render` gives when users' strings are left alone."""
    found = tokenizer.split_at_special_tokens(text)[1::2]
    escaper = _Escaper(text, set(found), keywords)
    thorough = tokenizer.split_at_special_tokens(render(escaper.thoroughly))
    if thorough[1::2] == found:
        return tokenizer.encode(text, add_special_tokens=False)

    # The lighter escape lets the template still see tags such as `</think>`.
    light = tokenizer.split_at_special_tokens(render(escaper.lightly))
    parts = light if light[1::2] == thorough[1::2] else thorough
    return tokenizer.encode_parts([escaper.undo(part) for part in parts])


def escape_within(value: Any, escape: Escape) -> Any:
    """A copy of a JSON value with every string escaped, keys included."""
    match value:
        case str():
            return escape(value)
        case list():
            return [escape_within(item, escape) for item in value]
        case dict():
            return {escape(key): escape_within(item, escape) for key, item in value.items()}
    return value


class _Escaper:
    """Swaps characters for stand-ins that do not occur in the prompt, and back."""

    def __init__(self, prompt: str, specials: set[str], keywords: Collection[str]) -> None:
        self._prompt = prompt
        self._specials = specials
        self._keywords = keywords
        self._spelled_out = any_of(specials)
        self._beginnings = {special[0] for special in specials}
        self._endings = tuple({word[cut:] for word in specials for cut in range(1, len(word))})
        self._stand_ins: dict[str, str] = {}

    def lightly(self, text: str) -> str:
        """Breaks up the special tokens that are spelled out in full."""
        return self._spelled_out.sub(lambda word: self._stand_in(word[0][0]) + word[0][1:], text)

    def thoroughly(self, text: str) -> str:
        """Leaves nothing that could begin a special token, or go on with one already begun."""
        if not (core := text.strip()) or text in self._keywords:
            return text
        if core.startswith(self._endings) or any(core in word for word in self._specials):
            text = text.replace(core[0], self._stand_in(core[0]), 1)
        for char in self._beginnings:
            text = text.replace(char, self._stand_in(char))
        return text

    def undo(self, text: str) -> str:
        for char, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, char).replace(_in_ascii(stand_in), _in_ascii(char))
        return text

    def _stand_in(self, char: str) -> str:
        while char not in self._stand_ins:
            pair = chr(secrets.choice(_FIRST_HALVES)) + chr(secrets.choice(_SECOND_HALVES))
            is_taken = pair in self._prompt or _in_ascii(pair) in self._prompt
            if not is_taken and pair not in self._stand_ins.values():
                self._stand_ins[char] = pair
        return self._stand_ins[char]


def _in_ascii(text: str) -> str:
    """As `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(text)[1:-1]
