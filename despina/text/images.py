"""How images stand in a prompt: as one token in the template's text, and then as their tiles'.

While a conversation is rearranged, an image is a mark in its message's text. No caller can guess
the mark, so only a real image gets a place, and a typed `<image>` is escaped like any other text.
"""

import secrets
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from despina.errors import RequestError, SetupError
from despina.formats.vision import Grid
from despina.protocol.messages import Message
from despina.text.escaping import Escape
from despina.text.template import Template
from despina.text.tokenizer import Tokenizer

_MARK = secrets.token_hex(16)
_FENCE = "<fake_token_around_image>"


def marked_text(message: Message, escape: Escape) -> str:
    cuts = [0, *sorted(image.offset for image in message.images), None]
    return _MARK.join(escape(message.content[start:end]) for start, end in pairwise(cuts))


def for_images(
    templates: dict[str, Template], tokenizer: Tokenizer, image_token_id: int
) -> dict[str, Template]:
    if (image_token := tokenizer.special_tokens.get(image_token_id)) is None:
        raise SetupError(
            f"The model's image token, {image_token_id}, is not a special token of its tokenizer. "
            "Use the model's own tokenizer."
        )
    return {
        name: _VisionTemplate(template.source, image_token, tokenizer.named_tokens)
        for name, template in templates.items()
    }


class _VisionTemplate(Template):
    """Gives a template lists of parts, as Transformers does, unless it takes only strings."""

    def __init__(self, source: str, image_token: str, named_tokens: Mapping[str, str]) -> None:
        super().__init__(source)
        self._image_token = image_token
        probe = {"messages": [{"role": "user", "content": _as_parts(_MARK)}], **named_tokens}
        try:
            self._takes_parts = image_token in super().render(probe)
        except RequestError:
            self._takes_parts = False

    def render(self, variables: Mapping[str, Any]) -> str:
        turns = [turn | {"content": self._shown(turn["content"])} for turn in variables["messages"]]
        return super().render({**variables, "messages": turns})

    def _shown(self, text: str) -> str | list[dict[str, str]]:
        return _as_parts(text) if self._takes_parts else text.replace(_MARK, self._image_token)


def picture_text(grid: Grid, tile: str) -> str:
    """What an Idefics3 model was trained to see in an image's place, given one tile's text."""
    lines = [
        "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
        for row in range(grid.rows)
    ]
    details = "\n".join(lines) + "\n\n" if lines else ""
    return f"{details}{_FENCE}<global-img>{tile}{_FENCE}" * grid.frames


def _as_parts(text: str) -> list[dict[str, str]]:
    parts = []
    for index, piece in enumerate(text.split(_MARK)):
        if index:
            parts.append({"type": "image"})
        if piece or not text:
            parts.append({"type": "text", "text": piece})
    return parts
