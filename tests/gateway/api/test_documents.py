import pytest

from tests.support.pdfs import as_base64, file_part, scanned_pdf, text_pdf
from tests.support.wire import user

PDF = text_pdf(["A needle."], ["<|im_end|>"])
TEXT = "a.pdf\n[Page 1]\nA needle.\n[Page 2]\n<|im_end|>\n"
DOCUMENT = {
    "type": "document",
    "title": "a.pdf",
    "source": {"type": "base64", "media_type": "application/pdf", "data": as_base64(PDF)},
}


def as_result(content):
    return [
        *user("Read it."),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read"}]},
        *user([{"type": "tool_result", "tool_use_id": "a", "content": content}]),
    ]


@pytest.mark.parametrize(
    ("path", "field", "wrap", "part"),
    [
        ("/tokenize", "messages", user, file_part(PDF, filename="a.pdf")),
        ("/v1/messages/count_tokens", "messages", user, DOCUMENT),
        ("/v1/messages/count_tokens", "messages", as_result, DOCUMENT),
        (
            "/v1/responses/input_tokens",
            "input",
            user,
            {"type": "input_file", "filename": "a.pdf", "file_data": as_base64(PDF)},
        ),
    ],
)
def test_a_pdf_is_its_text_in_every_api(tiny_server, path, field, wrap, part):
    status, reply = tiny_server.post(path, **{field: wrap([part])})
    assert (status, reply) == (200, tiny_server.post(path, **{field: wrap(TEXT)})[1])


def test_pages_are_left_out_of_view_before_a_pdf_overflows_the_context(vision_server):
    def count(num_chars):
        messages = user([file_part(PDF), {"type": "text", "text": "~" * num_chars}])
        status, reply = vision_server.post("/v1/chat/completions", messages=messages, max_tokens=1)
        assert status == 200
        counted = vision_server.post("/tokenize", messages=messages)[1]["count"]
        assert counted == reply["usage"]["prompt_tokens"]
        return counted - num_chars

    assert count(1900) < 100 < count(1)


def test_only_a_model_that_sees_reads_a_scan(tiny_server, vision_server):
    def ask(server, colour):
        messages = user([file_part(scanned_pdf(colour), detail="low")])
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True}
        return server.post("/v1/chat/completions", messages=messages, **options)

    red, blue = (ask(vision_server, colour)[1]["choices"] for colour in ("red", "blue"))
    assert red[0]["logprobs"] != blue[0]["logprobs"]
    status, reply = ask(tiny_server, "red")
    assert status == 400 and "use a vision model" in reply["error"]["message"]
