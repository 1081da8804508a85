"""POST /api/pull and DELETE /api/delete, which change the stored models."""

import hashlib
import json
from contextlib import suppress

from aiohttp import web
from pydantic import BaseModel, Field

from despina.errors import ErrorCode, RequestError, invalid
from despina.protocol.catalogue import ModelCards, Pull, PullProgress, Remove
from despina_gateway.api.ollama.models import OllamaModelName
from despina_gateway.api.ollama.reply import documented
from despina_gateway.errors import ollama_error
from despina_gateway.state import REGISTRY, SETTINGS
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.replies import JsonLinesTranslation, Omitted, json_reply


class OllamaPullRequest(OllamaModelName):
    stream: bool = Field(True, description="Report the progress, with one JSON object a line.")


class OllamaProgress(BaseModel):
    status: str
    digest: Omitted[str] = Field(None, description="Of the file's name. Clients key a bar on it.")
    total: Omitted[int] = None
    completed: Omitted[int] = None


@documented(body=OllamaPullRequest, reply=OllamaProgress, streams=True)
async def pull_model(request: web.Request) -> web.StreamResponse:
    """Downloads and converts a hub model. Where that is not allowed, a served one succeeds."""
    body = await read_body(request, OllamaPullRequest)
    call, registry = Pull(model=_required(body)), request.app[REGISTRY]
    progress = await _begin(request, call)
    if not body.stream:
        while not progress.is_done:
            progress = await registry.manager.ask(call, PullProgress)
        return json_reply(_spelled(progress))
    response = web.StreamResponse(headers={"Content-Type": JsonLinesTranslation.STREAM_TYPE})
    await response.prepare(request)
    try:
        while not progress.is_done:
            await response.write(_spelled(progress).model_dump_json().encode() + b"\n")
            progress = await registry.manager.ask(call, PullProgress)
        last = _spelled(progress).model_dump_json().encode()
    except RequestError as error:
        last = json.dumps(ollama_error(error)).encode()
    await response.write_eof(last + b"\n")
    return response


@documented(body=OllamaModelName, reply=OllamaProgress)
async def delete_model(request: web.Request) -> web.Response:
    """Unloads a stored model, and deletes its conversion."""
    name, registry = _required(await read_body(request, OllamaModelName)), request.app[REGISTRY]
    _require_admin(request, "Deleting a model")
    model, _ = await registry.find(name)
    model.expect_eviction()
    registry.take_in(await registry.manager.ask(Remove(model=model.id), ModelCards))
    return json_reply(OllamaProgress(status="success"))


async def _begin(request: web.Request, call: Pull) -> PullProgress:
    registry = request.app[REGISTRY]
    try:
        _require_admin(request, "Pulling a model")
        return await registry.manager.ask(call, PullProgress)
    except RequestError as refusal:
        with suppress(RequestError):  # Programs pull before they chat.
            if refusal.code in (ErrorCode.FORBIDDEN, ErrorCode.INVALID_REQUEST):
                await registry.find(call.model)
                return PullProgress(status="success", is_done=True)
        raise refusal from None


def _spelled(progress: PullProgress) -> OllamaProgress:
    if not (progress.file and progress.total_bytes):
        return OllamaProgress(status=progress.status)
    return OllamaProgress(
        status=progress.status,
        digest=f"sha256:{hashlib.sha256(progress.file.encode()).hexdigest()}",
        total=progress.total_bytes,
        completed=progress.completed_bytes,
    )


def _required(body: OllamaModelName) -> str:
    if not body.model:
        raise invalid("Name a model in 'model'.", "model")
    return body.model


def _require_admin(request: web.Request, deed: str) -> None:
    if not request.app[SETTINGS].enable_admin_endpoints:
        message = f"{deed} needs a server that was started with --enable-admin-endpoints."
        raise RequestError(ErrorCode.FORBIDDEN, message)


routes = [web.post("/api/pull", pull_model), web.delete("/api/delete", delete_model)]
