"""OpenAI's Responses API: /v1/responses."""

import json
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.protocol.limits import MAX_REQUEST_BYTES
from despina_gateway.api.openapi import documented
from despina_gateway.api.responses.items import ITEMS, Item, ItemReference
from despina_gateway.api.responses.objects import DeletedResponse, Response
from despina_gateway.api.responses.reply import ResponseTranslation, response_id_of
from despina_gateway.api.responses.request import ResponseRequest
from despina_gateway.api.responses.store import ResponseStore, Stored
from despina_gateway.state import SETTINGS
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import json_reply

STORE = web.AppKey("response_store", ResponseStore)


async def open_store(app: web.Application) -> AsyncIterator[None]:
    settings = app[SETTINGS]
    app[STORE] = ResponseStore(settings.max_stored_responses, settings.max_stored_response_bytes)
    yield


@documented(body=ResponseRequest, reply=Response, streams=True)
async def create_response(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in the shape of OpenAI's Responses API."""
    body = await read_body(request, ResponseRequest)
    store = request.app[STORE]
    conversation = _conversation(store, body)

    def keep(response: Response) -> bool:
        entry = Stored(response.model_dump_json().encode(), ITEMS.dump_json(conversation))
        return store.put(response.id, entry)

    return await relay(request, body, [body.call(conversation)], ResponseTranslation(body, keep))


@documented(reply=Response)
async def get_response(request: web.Request) -> web.StreamResponse:
    """Returns a stored response."""
    if request.query.get("stream", "false") != "false":
        raise invalid("A stored response cannot be streamed again. Leave 'stream' out.", "stream")
    entry = _find(request.app[STORE], request.match_info["response_id"], "response_id")
    return json_reply(entry.response)


@documented(reply=DeletedResponse)
async def delete_response(request: web.Request) -> web.StreamResponse:
    """Forgets a stored response."""
    response_id = request.match_info["response_id"]
    if not request.app[STORE].delete(response_id):
        raise _not_stored(response_id, "response_id")
    return json_reply(DeletedResponse(id=response_id))


def _conversation(store: ResponseStore, body: ResponseRequest) -> list[Item]:
    items: list[Item] = []
    if body.previous_response_id:
        previous = _find(store, body.previous_response_id, "previous_response_id")
        items = ITEMS.validate_json(previous.history) + ITEMS.validate_python(_output(previous))
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    referred = _referred_items(store, references)
    return items + [
        referred[item.id] if isinstance(item, ItemReference) else item for item in body.input
    ]


def _referred_items(store: ResponseStore, item_ids: list[str]) -> dict[str, Item]:
    found = {
        item["id"]: item
        for response_id in set(map(response_id_of, item_ids))
        if (entry := store.get(response_id))
        for item in _output(entry)
    }
    if missing := set(item_ids).difference(found):
        raise _not_stored(min(missing), "input")
    # A short reference that is repeated could otherwise stand for gigabytes.
    sizes = {item_id: len(json.dumps(item)) for item_id, item in found.items()}
    if sum(sizes[item_id] for item_id in item_ids) > MAX_REQUEST_BYTES:
        message = f"The items that 'input' refers to are over {MAX_REQUEST_BYTES >> 20} MiB."
        raise RequestError(ErrorCode.REQUEST_TOO_LARGE, message, "input")
    return dict(zip(found, ITEMS.validate_python(list(found.values())), strict=True))


def _output(entry: Stored) -> list[dict[str, Any]]:
    output: list[dict[str, Any]] = json.loads(entry.response)["output"]
    return output


def _find(store: ResponseStore, response_id: str, param: str) -> Stored:
    if entry := store.get(response_id):
        return entry
    raise _not_stored(response_id, param)


def _not_stored(name: str, param: str) -> RequestError:
    return RequestError(
        ErrorCode.NOT_FOUND,
        f"{quoted(name)} is not stored: the oldest responses are dropped, and none outlives the "
        "server. Send the whole conversation as 'input'.",
        param,
    )


routes = [
    web.post("/v1/responses", create_response),
    web.get("/v1/responses/{response_id}", get_response),
    web.delete("/v1/responses/{response_id}", delete_response),
]
