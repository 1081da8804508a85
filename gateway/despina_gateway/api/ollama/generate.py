"""POST /api/chat and /api/generate."""

from aiohttp import web

from despina.errors import ErrorCode, RequestError, context_length_error
from despina.protocol.calls import GenerationRequest, Tokenize
from despina.protocol.replies import Tokens
from despina_gateway.api.ollama.reply import (
    ChatTranslation,
    GenerateTranslation,
    OllamaChatReply,
    OllamaGenerateReply,
    OllamaReply,
    documented,
)
from despina_gateway.api.ollama.request import OllamaBody, OllamaChatRequest, OllamaGenerateRequest
from despina_gateway.generation import ask, describe
from despina_gateway.state import REGISTRY, SETTINGS
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import json_reply
from despina_gateway.translation.truncation import (
    check_context_asked_for,
    truncated,
    truncated_history,
)


@documented(body=OllamaChatRequest, reply=OllamaChatReply, streams=True)
async def chat(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in Ollama's shape."""
    body = await read_body(request, OllamaChatRequest)
    if not body.messages:
        return await _load_or_unload(request, body, OllamaChatReply)
    translation = ChatTranslation(body)
    call, wanted = body.call(), body.context_options.num_ctx
    if body.truncate:
        call = await truncated(request, body.model, call, wanted)
    return await relay(request, body, [call], translation)


@documented(body=OllamaGenerateRequest, reply=OllamaGenerateReply, streams=True)
async def generate(request: web.Request) -> web.StreamResponse:
    """Answers one prompt, or completes code, in Ollama's shape."""
    body = await read_body(request, OllamaGenerateRequest)
    if not (body.prompt or body.suffix or body.images):
        return await _load_or_unload(request, body, OllamaGenerateReply)
    translation = GenerateTranslation(body)
    description = await describe(request, body.model)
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
        call = GenerationRequest.model_construct(prompt=history + new, options=call.options)
    return await relay(request, body, [call], translation)


async def _load_or_unload(
    request: web.Request, body: OllamaBody, shape: type[OllamaReply]
) -> web.Response:
    registry = request.app[REGISTRY]
    model, _ = await registry.find(body.model)
    name = body.model or model.id
    if not body.wants_unloading:
        await describe(request, body.model)
        return json_reply(shape(model=name, done=True, done_reason="load"))
    if not request.app[SETTINGS].enable_admin_endpoints:
        raise RequestError(
            ErrorCode.FORBIDDEN,
            "Unloading a model needs a server that was started with --enable-admin-endpoints.",
        )
    await registry.loader.unload(model)
    return json_reply(shape(model=name, done=True, done_reason="unload"))


routes = [web.post("/api/chat", chat), web.post("/api/generate", generate)]
