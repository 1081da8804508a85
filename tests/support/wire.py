"""Talks to a gateway without an SDK, for tests of what is really on the wire."""

import http.client
import json
from contextlib import closing, contextmanager

from tests.support.server import PATIENCE

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 12}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
CHAT_TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def user(text):
    return [{"role": "user", "content": text}]


@contextmanager
def sent(server, path, body, headers=None):
    """The connection, once the request is sent. `body` is bytes, or is written as JSON."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    with closing(connection):
        data = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, data, headers or {})
        yield connection


def answer(server, path, **body):
    status, reply = server.post(path, **body)
    assert status == 200, reply
    return reply


def refusal(server, path, status=400, **body):
    actual, reply = server.post(path, **body)
    assert actual == status, reply
    return reply["error"]


def frames(server, path, **body):
    """A whole stream's data, each parsed unless it is `[DONE]`."""
    with sent(server, path, {"stream": True, **body}) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    assert response.headers["Content-Type"].startswith("text/event-stream")
    data = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def chunks(server, path, **body):
    *parsed, last = frames(server, path, **body)
    assert last == "[DONE]"
    return parsed
