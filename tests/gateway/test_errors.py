import io

import pytest

from despina.errors import ErrorCode, RequestError
from despina.protocol.limits import MAX_REQUEST_BYTES
from despina_gateway.errors import anthropic_error, openai_error, status_of


@pytest.mark.parametrize("code", ErrorCode)
def test_every_code_has_a_status_and_both_shapes(code):
    error = RequestError(code, "Because.", "field")

    assert 400 <= status_of(error) < 600
    assert openai_error(error)["error"].keys() == {"message", "type", "param", "code"}
    assert anthropic_error(error)["error"]["message"] == "Because."


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nowhere", 404, "not_found"),
        ("GET", "/v1/admin/models", 404, "not_found"),
        ("GET", "/v1/models/%F0%9F%99%82%FF", 404, "model_not_found"),
        ("GET", "/v1/completions", 405, "invalid_request"),
    ],
)
async def test_a_wrong_route_gets_an_openai_error(narrow, method, path, status, code):
    response = await narrow.send(method, path)

    assert (response.status, (await response.json())["error"]["code"]) == (status, code)
    assert response.headers.get("Allow") == ("POST" if status == 405 else None)


async def test_a_body_over_the_limit_is_a_413(narrow):
    body = io.BytesIO(b" " * (MAX_REQUEST_BYTES + 1))
    response = await narrow.send("POST", "/v1/completions", data=body)

    assert (response.status, (await response.json())["error"]["code"]) == (413, "request_too_large")


async def test_an_unknown_model_is_a_404_that_names_the_real_one(narrow):
    response = await narrow.post(model="gpt-4o", stream=True)

    error = (await response.json())["error"]
    assert (response.status, error["code"], error["param"]) == (404, "model_not_found", "model")
    assert "'long'" in error["message"]


async def test_anthropics_routes_get_anthropics_shape(narrow):
    response = await narrow.send("GET", "/v1/messages/batches")

    assert (await response.json())["error"]["type"] == "not_found_error"
