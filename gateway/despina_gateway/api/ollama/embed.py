"""POST /api/embed, and the older /api/embeddings."""

import asyncio
import math
import time
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field

from despina.formats.tasks import Task
from despina.protocol.calls import Embed, Shaping
from despina.protocol.limits import MAX_EMBEDDED_INPUTS
from despina.protocol.replies import EmbedderDescription, Embeddings
from despina_gateway.api import embeddings
from despina_gateway.api.ollama.reply import documented
from despina_gateway.api.ollama.request import ContextOptions, KeepAlive
from despina_gateway.state import REGISTRY
from despina_gateway.translation.bodies import Body, expecting, read_body
from despina_gateway.translation.replies import json_reply

_Texts = Annotated[list[str], Field(max_length=MAX_EMBEDDED_INPUTS, fail_fast=True)]


class _EmbedBody(Body):
    truncate: bool = Field(True, description="Cut an input that is too long.")
    options: ContextOptions = ContextOptions()
    keep_alive: KeepAlive = None


class OllamaEmbedRequest(_EmbedBody):
    prompt: Annotated[None, expecting("sent as 'input' on this route")] = None
    input: Annotated[
        str | _Texts, expecting(f"a string, or a list of up to {MAX_EMBEDDED_INPUTS:,} strings")
    ] = Field("", description="None only loads the model.")
    dimensions: int = Field(0, ge=0, description="Cut each vector to this length.")


class OllamaEmbedReply(BaseModel):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class OllamaEmbeddingRequest(_EmbedBody):
    input: Annotated[None, expecting("sent as 'prompt' on this route, or to /api/embed")] = None
    prompt: str = ""


class OllamaEmbeddingReply(BaseModel):
    embedding: list[float]


@documented(body=OllamaEmbedRequest, reply=OllamaEmbedReply)
async def embed(request: web.Request) -> web.StreamResponse:
    """Returns a vector of length 1 for each input, in Ollama's shape."""
    body = await read_body(request, OllamaEmbedRequest)
    reply = await _embed(request, body, to_unit_length=True)
    return await asyncio.to_thread(json_reply, reply)


@documented(body=OllamaEmbeddingRequest, reply=OllamaEmbeddingReply)
async def embed_one(request: web.Request) -> web.StreamResponse:
    """Returns one text's vector, in Ollama's older shape."""
    old = await read_body(request, OllamaEmbeddingRequest)
    body = OllamaEmbedRequest(**dict(old) | {"input": old.prompt, "prompt": None})
    vectors = (await _embed(request, body, to_unit_length=False)).embeddings
    return json_reply(OllamaEmbeddingReply(embedding=vectors[0] if vectors else []))


async def _embed(
    request: web.Request, body: OllamaEmbedRequest, to_unit_length: bool
) -> OllamaEmbedReply:
    registry, started_at = request.app[REGISTRY], time.monotonic_ns()
    model, _ = await registry.find(body.model, [Task.EMBED])
    result = Embeddings(kind="embeddings", vectors=[], prompt_tokens=0)
    model.keep_alive(body.keep_alive)
    description = await model.use(EmbedderDescription, [Task.EMBED])
    loaded_at = time.monotonic_ns()
    if body.input:
        may_cut = body.truncate and body.options.num_ctx <= description.max_model_len
        call = Embed(
            inputs=[body.input] if isinstance(body.input, str) else list(body.input),
            shaping=Shaping(truncate_prompt_tokens=-1 if may_cut else None),
            dimensions=body.dimensions or None,
        )
        _, result = await embeddings.embed(request, model.id, call)
    scale = to_unit_length and not description.normalize
    vectors = await asyncio.to_thread(lambda: [_scaled(each, scale) for each in result.as_floats()])
    return OllamaEmbedReply.model_construct(
        model=body.model or model.id,
        embeddings=vectors,
        total_duration=time.monotonic_ns() - started_at,
        load_duration=loaded_at - started_at,
        prompt_eval_count=result.prompt_tokens,
    )


def _scaled(vector: list[float], to_unit_length: bool) -> list[float]:
    length = math.hypot(*vector) if to_unit_length else 0
    return [value / length for value in vector] if length else vector


routes = [web.post("/api/embed", embed), web.post("/api/embeddings", embed_one)]
