"""Each API's way to send a picture, with its own SDK. All must come to the same prompt."""

import anthropic
import openai
import pytest

from tests.support.pictures import as_base64, asking, data_url, image_part, noise

PICTURE = noise(60, 40, seed=7)
GREEDY = {"model": "seeing", "extra_body": {"temperature": 0}}
STRICT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}

INPUT_IMAGE = {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": as_base64(PICTURE)},
}


@pytest.fixture(scope="module")
def client(vision_server):
    with openai.OpenAI(base_url=f"{vision_server.url}/v1", **STRICT) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(vision_server):
    with anthropic.Anthropic(base_url=vision_server.url, **STRICT) as client:
        yield client


def chat(client, messages):
    reply = client.chat.completions.create(messages=messages, max_tokens=6, **GREEDY)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(client, items, **fields):
    reply = client.responses.create(input=items, max_output_tokens=6, **GREEDY, **fields)
    return reply.output_text, reply.usage.input_tokens


def message(client, messages):
    reply = client.messages.create(messages=messages, max_tokens=6, **GREEDY)
    return reply.content[0].text, client.messages.count_tokens(
        model="seeing", messages=messages
    ).input_tokens


def test_a_question_about_a_picture(client, anthropic_client):
    right = chat(client, asking("See ", PICTURE, "What is it?"))
    assert right[1] > 7 * 16
    assert respond(client, asking("See ", INPUT_IMAGE, "What is it?")) == right
    assert message(anthropic_client, asking("See ", IMAGE_BLOCK, "What is it?")) == right
    by_url = {"type": "image", "source": {"type": "url", "url": data_url(PICTURE)}}
    assert message(anthropic_client, asking("See ", by_url, "What is it?")) == right


def test_a_stream(client):
    chunks = client.chat.completions.create(
        messages=asking(PICTURE), max_tokens=6, stream=True, **GREEDY
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == chat(client, asking(PICTURE))[0]


def test_low_detail_in_responses(client):
    right = chat(client, asking(image_part(PICTURE, detail="low")))
    assert right[1] < 2 * 16 + 20
    assert respond(client, asking(INPUT_IMAGE | {"detail": "low"})) == right


def test_a_stored_response_keeps_its_picture(client):
    first = client.responses.create(input=asking(INPUT_IMAGE), max_output_tokens=3, **GREEDY)
    later = [{"role": "assistant", "content": first.output_text}, *asking("And then?")]
    right = chat(client, [*asking(PICTURE), *later])
    assert respond(client, "And then?", previous_response_id=first.id) == right


def test_a_tools_result_may_be_a_picture(client, anthropic_client):
    function = {"name": "look", "arguments": "{}"}
    right = chat(
        client,
        [
            *asking("Look."),
            {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": [image_part(PICTURE)]},
        ],
    )
    assert right[1] > 7 * 16
    items = [
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": [INPUT_IMAGE]},
    ]
    assert respond(client, [*asking("Look."), *items]) == right
    use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE_BLOCK]}
    turns = [*asking("Look."), {"role": "assistant", "content": [use]}, *asking(result)]
    assert message(anthropic_client, turns) == right


def test_stored_files_are_refused(client, anthropic_client):
    with pytest.raises(openai.BadRequestError, match="needs either a URL"):
        respond(client, asking({"type": "input_image", "file_id": "file-1"}))
    with pytest.raises(anthropic.BadRequestError, match="'base64', 'url'"):
        message(anthropic_client, asking({"type": "image", "source": {"type": "file"}}))
