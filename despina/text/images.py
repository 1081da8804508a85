"""How media stand in a chat template's text: each as one token, the model's marker.

While a conversation is rearranged, a medium is a mark in its message's text. No caller can guess
the mark, so only a real one gets a place, and a typed `<image>` is escaped like any other text.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from despina.errors import RequestError, SetupError
from despina.protocol.messages import Message
from despina.text.escaping import Escape
from despina.text.template import Template
from despina.text.tokenizer import Tokenizer

_IMAGE, _OTHER, _WORDS = (secrets.token_hex(16) for _ in range(3))
_MARKS = re.compile(f"({_IMAGE}|{_OTHER})")


def marked_text(message: Message, escape: Escape) -> str:
    text, start = "", 0
    for image in sorted(message.images, key=lambda image: image.offset):
        text += escape(message.content[start : image.offset])
        text += _IMAGE if image.kind == "image" else _OTHER
        start = image.offset
    return text + escape(message.content[start:])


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
    """Gives a template lists of parts where there are media, or where it takes nothing else."""

    def __init__(self, source: str, marker: str, named_tokens: Mapping[str, str]) -> None:
        super().__init__(source)
        self._marker = marker
        self._takes_parts = marker in self._try([{"type": "image"}], named_tokens)
        self._takes_text = _WORDS in self._try(_WORDS, named_tokens)

    def render(self, variables: Mapping[str, Any]) -> str:
        turns = [turn | {"content": self._shown(turn["content"])} for turn in variables["messages"]]
        return super().render({**variables, "messages": turns})

    def _try(self, content: object, named_tokens: Mapping[str, str]) -> str:
        try:
            turn = {"role": "user", "content": content}
            return super().render({"messages": [turn], **named_tokens})
        except RequestError:
            return ""

    def _shown(self, text: str) -> str | list[dict[str, str]]:
        if self._takes_parts and (_MARKS.search(text) or not self._takes_text):
            return [self._part(piece) for piece in _MARKS.split(text) if piece or not text]
        return _MARKS.sub(lambda _: self._marker, text)

    def _part(self, piece: str) -> dict[str, str]:
        """A video or a recording is a bare marker, since its processor writes all around it."""
        if piece == _IMAGE:
            return {"type": "image"}
        return {"type": "text", "text": self._marker if piece == _OTHER else piece}
