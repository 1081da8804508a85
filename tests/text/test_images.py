import pytest

from despina.errors import SetupError
from despina.protocol.calls import GenerationRequest
from despina.settings import DecoderSettings
from despina.text import TextModel
from despina.text.tokenizer import Tokenizer
from tests.support.pictures import asking, image_part
from tests.support.tiny_tokenizer import CHATML

IMAGE = image_part("data:,")


def prompt(folder, messages, template=None, **options):
    """The prompt's text, with a star for each image token."""
    [image_id] = Tokenizer.load(folder).encode("<image>")
    text = TextModel.load(folder, DecoderSettings(chat_template=template), [], image_id)
    token_ids = text.prepare(GenerationRequest(messages=messages, options=options), 1000).token_ids
    return b"".join(b"*" if t == image_id else text.tokenizer.token_bytes(t) for t in token_ids)


def test_a_template_that_takes_only_parts_still_gets_plain_messages(vision_model):
    assert b"user:Hello<" in prompt(vision_model, [{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("template", [None, CHATML])
def test_images_keep_their_places_in_either_kind_of_template(vision_model, template):
    messages = asking(IMAGE, IMAGE, "é", "<image>", IMAGE, "b")
    assert "**é\n<image>*b<|im_end|>".encode() in prompt(vision_model, messages, template)


def test_a_message_that_ends_in_an_image_can_be_continued(vision_model):
    assert prompt(vision_model, asking("a", IMAGE), continue_final_message=True).endswith(b":a*")


def test_an_image_token_that_anyone_could_type_stops_the_start(vision_model):
    with pytest.raises(SetupError, match="not a special token"):
        TextModel.load(vision_model, DecoderSettings(), [], image_token_id=100)
