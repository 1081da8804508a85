import base64

import pytest
from pydantic import ValidationError

from despina.media.payloads import read_data_url
from despina.protocol.messages import Image, Message

TEXT = {"type": "text", "text": "Four."}
PICTURE = bytes(range(255, 200, -1))
ENCODED = base64.b64encode(PICTURE).decode()


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, TEXT]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, TEXT]},
        {"content": [{"type": "reasoning", "text": "Hm."}, {"type": "redacted_thinking"}, TEXT]},
        {"content": [{"type": "thinking", "thinking": "A copy."}, TEXT], "reasoning": "Hm."},
        {"content": "Four.", "thinking": "Hm."},
    ],
)
def test_an_earlier_thought_is_that_turns_reasoning(fields):
    message = Message.model_validate({"role": "assistant"} | fields)
    assert (message.reasoning_content, message.content) == ("Hm.", "Four.")


def test_a_user_has_no_thoughts():
    with pytest.raises(ValidationError, match="each part must be"):
        Message(role="user", content=[{"type": "thinking", "thinking": "Hm."}])


@pytest.mark.parametrize("header", ["", "data:image/png;base64,", "data:;base64,data:a/b;base64,"])
def test_an_image_may_have_no_header_or_two(header):
    assert read_data_url(Image(url=header + ENCODED).url) == PICTURE


def test_a_text_file_may_lack_its_padding():
    part = {"type": "file", "file": {"file_data": "Pz8-Pw"}}
    assert Message(role="user", content=[part]).content == "??>?"
