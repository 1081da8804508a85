"""Keeps users' text from becoming special tokens on its way through a chat template.

Looking for `<|im_end|>` in each message is not enough: a template may trim, cut and join strings,
and so assemble one. Instead the template is run again on text from which no special token can be
built. The special tokens in that rendering are the template's own, and the only ones allowed.

Tags such as `<tool_call>` are text in what users and tools say. The application and the model may
use them: system prompts teach them, and earlier replies hold them.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from typing import Any

from despina.text.tokenizer import Tokenizer, any_of

Escape = Callable[[str], str]

# Rare ideographs, which `upper`, `trim`, `tojson` and `repr` all leave alone.
_FIRST_HALVES = range(0x3400, 0x4000)
_SECOND_HALVES = range(0x4000, 0x4DB0)


def split_rendered(
    text: str,
    render: Callable[[Escape, Escape], str],
    keywords: Collection[str],
    tokenizer: Tokenizer,
) -> list[str] | None:
    """`text` for `encode_parts`, or None if all that it spells is meant as a token.

    `text` is what `render` gives when nothing is escaped. That takes an escape for all of the
    caller's strings, and one for those in which tags are text too.
    """
    found = tokenizer.split_at_special_tokens(text)[1::2]
    escaper = _Escaper(text, set(found), tokenizer.tags.values(), keywords)
    parts = tokenizer.split_at_special_tokens(render(escaper.thoroughly, escaper.tags))
    if parts[1::2] == found and not escaper.has_met_tags:
        return None

    # The lighter escape lets the template still see tags such as `</think>`.
    light = tokenizer.split_at_special_tokens(render(escaper.lightly, escaper.tags))
    if light[1::2] == parts[1::2]:
        parts = light
    return [
        escaper.undo(piece)
        for index, part in enumerate(parts)
        for piece in ([part] if index % 2 else escaper.tag_pattern.split(part))
    ]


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

    def __init__(
        self, prompt: str, specials: set[str], tags: Collection[str], keywords: Collection[str]
    ) -> None:
        self.tag_pattern = any_of(tags)
        self.has_met_tags = False
        self._prompt = prompt
        self._specials = specials
        self._keywords = keywords
        self._spelled_out = any_of(specials)
        self._beginnings = {special[0] for special in specials}
        self._endings = tuple({word[cut:] for word in specials for cut in range(1, len(word))})
        self._stand_ins: dict[str, str] = {}

    def tags(self, text: str) -> str:
        text, count = self.tag_pattern.subn(self._broken, text)
        self.has_met_tags |= count > 0
        return text

    def lightly(self, text: str) -> str:
        """Breaks up the special tokens that are spelled out in full."""
        return self._spelled_out.sub(self._broken, text)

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

    def _broken(self, word: re.Match[str]) -> str:
        return self._stand_in(word[0][0]) + word[0][1:]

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
