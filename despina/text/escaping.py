"""Keeps users' text from becoming special tokens on its way through a chat template.

Looking for `<|im_end|>` in each message is not enough: a template may trim, cut and join strings,
and so assemble one. Instead the template is run again on text from which no special token can be
built. The special tokens in that rendering are the template's own, and the only ones allowed.
"""

import re
import secrets
from collections.abc import Callable, Collection
from typing import Any

from despina.text.tokenizer import Tokenizer, any_of

Escape = Callable[[str], str]

# An escaped character is this secret and its code point. Digits survive every filter unchanged.
_SECRET = str(10**19 + secrets.randbelow(10**19))
_ESCAPED = re.compile(_SECRET + r"(\d{7})")


def encode_rendered(
    text: str, render: Callable[[Escape], str], keywords: Collection[str], tokenizer: Tokenizer
) -> list[int]:
    """Encodes `text`, which is what `render` gives when users' strings are left alone."""
    found = tokenizer.split_at_special_tokens(text)[1::2]
    thorough = tokenizer.split_at_special_tokens(render(_thorough_escape(set(found), keywords)))
    if thorough[1::2] == found:
        return tokenizer.encode(text, add_special_tokens=False)

    # The lighter escape lets the template still see tags such as `</think>`.
    light = tokenizer.split_at_special_tokens(render(_light_escape(set(found))))
    parts = light if light[1::2] == thorough[1::2] else thorough
    return tokenizer.encode_parts([_unescape(part) for part in parts])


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


def _light_escape(specials: set[str]) -> Escape:
    """Breaks up the special tokens that are spelled out in full."""
    pattern = any_of(specials)
    return lambda text: pattern.sub(lambda match: _hide_first(match[0]), text)


def _thorough_escape(specials: set[str], keywords: Collection[str]) -> Escape:
    """Leaves nothing that could begin a special token, or carry on one that the template began."""
    beginnings = {special[0] for special in specials}
    endings = tuple({special[cut:] for special in specials for cut in range(1, len(special))})

    def escape(text: str) -> str:
        if not (core := text.strip()) or text in keywords:
            return text
        if core.startswith(endings) or any(core in special for special in specials):
            text = text.replace(core[0], _hide_first(core[0]), 1)
        for beginning in beginnings:
            text = text.replace(beginning, _hide_first(beginning))
        return text

    return escape


def _hide_first(text: str) -> str:
    return f"{_SECRET}{ord(text[0]):07}{text[1:]}"


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1])), text)
