"""POST /api/chat and /api/generate."""

from typing import TypeVar

from aiohttp import web

from despina.errors import context_length_error
from despina.protocol.calls import Tokenize
from despina.protocol.replies import Description, Tokens
from despina_gateway.api.ollama.reply import (
    ChatTranslation,
    GenerateTranslation,
    OllamaChatReply,
    OllamaGenerateReply,
    OllamaReply,
    documented,
)
from despina_gateway.api.ollama.request import OllamaBody, OllamaChatRequest, OllamaGenerateRequest
from despina_gateway.generation import ask
from despina_gateway.served_model import ServedModel
from despina_gateway.state import REGISTRY, SETTINGS
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import json_reply
from despina_gateway.translation.truncation import (
    check_context_asked_for,
    truncated,
    truncated_history,
)

_BodyT = TypeVar("_BodyT", bound=OllamaBody)


@documented(body=OllamaChatRequest, reply=OllamaChatReply, streams=True)
async def chat(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in Ollama's shape."""
    body, model = await _read(request, OllamaChatRequest)
    if not body.messages:
        return await _load_or_unload(request, body, model, OllamaChatReply)
    translation = ChatTranslation(body)
    call, wanted = body.call(), body.context_options.num_ctx
    if body.truncate:
        call = await truncated(request, body.model, call, wanted)
    return await relay(request, body, [call], translation)


@documented(body=OllamaGenerateRequest, reply=OllamaGenerateReply, streams=True)
async def generate(request: web.Request) -> web.StreamResponse:
    """Answers one prompt, or completes code, in Ollama's shape."""
    body, model = await _read(request, OllamaGenerateRequest)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(request, body, model, OllamaGenerateReply)
    translation = GenerateTranslation(body)
    description = await model.use(Description)
    call = body.call(description.has_chat_template)
    # The reply's `context`. Token ids alone would not bring an image back.
    call = call.with_options(return_token_ids=not (body.raw or body.suffix or body.images))
    if body.context:
        new = (await ask(request, body.model, Tokenize(request=call), Tokens)).token_ids
        history, limit, asked = body.context, description.max_model_len, body.context_options
        if body.truncate:
            check_context_asked_for(len(history) + len(new), limit, asked.num_ctx)
            history = truncated_history(history, len(new), limit, call.options, asked.num_keep)
        if (length := len(history) + len(new)) > limit:
            raise context_length_error(length, limit)
        call = call.model_copy(update={"history": history})
    return await relay(request, body, [call], translation)


async def _read(request: web.Request, kind: type[_BodyT]) -> tuple[_BodyT, ServedModel]:
    body = await read_body(request, kind)
    model, _ = await request.app[REGISTRY].find(body.model)
    model.keep_alive(body.keep_alive)
    return body, model


async def _load_or_unload(
    request: web.Request, body: OllamaBody, model: ServedModel, shape: type[OllamaReply]
) -> web.Response:
    name = body.model or model.id
    if body.keep_alive != 0:
        await model.ensure_loaded()
        return json_reply(shape(model=name, done=True, done_reason="load"))
    await model.unload(is_operator=request.app[SETTINGS].enable_admin_endpoints, when_idle=True)
    return json_reply(shape(model=name, done=True, done_reason="unload"))


routes = [web.post("/api/chat", chat), web.post("/api/generate", generate)]
