"""OpenAI's Responses API: /v1/responses."""

import json
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Any

from aiohttp import web

from despina.errors import ErrorCode, RequestError, invalid, quoted
from despina.protocol.calls import GenerationRequest
from despina.protocol.limits import MAX_REQUEST_BYTES
from despina_gateway.api.openapi import documented
from despina_gateway.api.responses.items import ITEMS, Item, ItemReference
from despina_gateway.api.responses.objects import DeletedResponse, InputTokenCount, Response
from despina_gateway.api.responses.reply import ResponseTranslation, response_id_of
from despina_gateway.api.responses.request import ResponseRequest
from despina_gateway.api.responses.store import ResponseStore, ScopedStore, Stored
from despina_gateway.generation import count_tokens
from despina_gateway.state import SETTINGS, scope_of
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import json_reply
from despina_gateway.translation.truncation import truncated

STORE = web.AppKey("response_store", ResponseStore)


async def open_store(app: web.Application) -> AsyncIterator[None]:
    settings = app[SETTINGS]
    limits = (settings.max_stored_responses, settings.max_stored_response_bytes)
    with closing(ResponseStore(settings.response_store, *limits)) as app[STORE]:
        yield


@documented(body=ResponseRequest, reply=Response, streams=True)
async def create_response(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in the shape of OpenAI's Responses API."""
    body = await read_body(request, ResponseRequest)
    store = _store_of(request)
    conversation = await _conversation(store, body)
    call, toolset = body.call(conversation)
    call = await _fitted(request, body, call)

    async def keep(response: Response) -> bool:
        entry = Stored(response.model_dump_json().encode(), ITEMS.dump_json(conversation))
        return await store.put(response.id, entry)

    return await relay(request, body, [call], ResponseTranslation(body, toolset, keep))


@documented(body=ResponseRequest, reply=InputTokenCount)
async def count_input_tokens(request: web.Request) -> web.StreamResponse:
    """Counts the tokens that a conversation and its tools would take."""
    body = await read_body(request, ResponseRequest)
    call, _ = body.call(await _conversation(_store_of(request), body))
    num_tokens = await count_tokens(request, body.model, await _fitted(request, body, call))
    return json_reply(InputTokenCount(input_tokens=num_tokens))


@documented(reply=Response)
async def get_response(request: web.Request) -> web.StreamResponse:
    """Returns a stored response."""
    if request.query.get("stream", "false") != "false":
        raise invalid("A stored response cannot be streamed again. Leave 'stream' out.", "stream")
    entry = await _find(_store_of(request), request.match_info["response_id"], "response_id")
    return json_reply(entry.response)


@documented(reply=DeletedResponse)
async def delete_response(request: web.Request) -> web.StreamResponse:
    """Forgets a stored response."""
    response_id = request.match_info["response_id"]
    if not await _store_of(request).delete(response_id):
        raise _not_stored(response_id, "response_id")
    return json_reply(DeletedResponse(id=response_id))


def _store_of(request: web.Request) -> ScopedStore:
    return ScopedStore(request.app[STORE], scope_of(request))


async def _fitted(
    request: web.Request, body: ResponseRequest, call: GenerationRequest
) -> GenerationRequest:
    return call if body.truncation == "disabled" else await truncated(request, body.model, call)


async def _conversation(store: ScopedStore, body: ResponseRequest) -> list[Item]:
    items: list[Item] = []
    if body.previous_response_id:
        previous = await _find(store, body.previous_response_id, "previous_response_id")
        items = ITEMS.validate_json(previous.history) + ITEMS.validate_python(_output(previous))
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    referred = await _referred_items(store, references)
    return items + [
        referred[item.id] if isinstance(item, ItemReference) else item for item in body.input
    ]


async def _referred_items(store: ScopedStore, item_ids: list[str]) -> dict[str, Item]:
    found = {
        item["id"]: item
        for response_id in set(map(response_id_of, item_ids))
        if (entry := await store.get(response_id))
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


async def _find(store: ScopedStore, response_id: str, param: str) -> Stored:
    if entry := await store.get(response_id):
        return entry
    raise _not_stored(response_id, param)


def _not_stored(name: str, param: str) -> RequestError:
    return RequestError(
        ErrorCode.NOT_FOUND,
        f"{quoted(name)} is not stored: the oldest responses are dropped, and without "
        "--response-store none outlives the server. Send the whole conversation as 'input'.",
        param,
    )


routes = [
    web.post("/v1/responses", create_response),
    web.post("/v1/responses/input_tokens", count_input_tokens),
    web.get("/v1/responses/{response_id}", get_response),
    web.delete("/v1/responses/{response_id}", delete_response),
]
