"""POST /v1/embeddings, and what the other routes of models that do not generate share with it."""

import asyncio
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from aiohttp import web
from pydantic import BaseModel, Field, Strict, model_validator

from despina.errors import invalid
from despina.formats.tasks import Task
from despina.protocol.calls import Embed, Shaping
from despina.protocol.limits import MAX_EMBEDDED_INPUTS, MAX_TOKEN_LIST
from despina.protocol.options import TokenId
from despina.protocol.replies import EmbedderDescription, Embeddings
from despina_gateway.api.openapi import documented
from despina_gateway.observability.visit import Visit
from despina_gateway.state import REGISTRY
from despina_gateway.translation.bodies import Body, expecting, read_body
from despina_gateway.translation.replies import json_reply

# Writing more vectors than this as numbers takes long enough for other clients' streams to feel it.
_MAX_INLINE_VECTORS = 16

_Ids = Annotated[
    list[Annotated[TokenId, Strict()]],
    Field(min_length=1, max_length=MAX_TOKEN_LIST, fail_fast=True),
]
_Batch = Annotated[list[str | _Ids], Field(max_length=MAX_EMBEDDED_INPUTS, fail_fast=True)]
_SHAPES = f"a string, a list of token ids, or a list of up to {MAX_EMBEDDED_INPUTS:,} of those"
Inputs = Annotated[str | _Ids | _Batch, expecting(_SHAPES)]
_POOLER = "start the server with --pooler-config"


def listed(given: Any) -> list[Any]:
    """One text, or one list of token ids, may stand for a list of one."""
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


class EncoderRequest(Body, Shaping):
    """What every request to a model that does not generate has."""

    #: Other servers' fields that we cannot honour: the value that asks for nothing, and the cure.
    UNSUPPORTED: ClassVar[dict[str, tuple[object, str]]] = {"messages": (None, "send plain text")}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: Any) -> Any:
        for name, (usual, cure) in cls.UNSUPPORTED.items():
            if fields.get(name) not in (None, usual):
                raise invalid(f"'{name}' is not supported here: {cure}.", name)
        return fields

    def as_call(self, inputs: list[Any], **fields: Any) -> Embed:
        shaping = Shaping(**self.model_dump(include=set(Shaping.model_fields)))
        # Checking a million ids a second time would hold up the event loop.
        return Embed.model_construct(inputs=inputs, shaping=shaping, **fields)


class EmbeddingRequest(EncoderRequest):
    UNSUPPORTED: ClassVar = EncoderRequest.UNSUPPORTED | {
        "normalize": (None, _POOLER),
        "use_activation": (None, _POOLER),
        "embed_dtype": ("float32", "vectors are float32"),
        "endianness": ("native", "vectors are little-endian"),
    }

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Cut each vector to this length.")


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EncoderUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, *results: Embeddings) -> Self:
        count = sum(result.prompt_tokens for result in results)
        return cls(prompt_tokens=count, total_tokens=count)


class EmbeddingList(BaseModel):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: EncoderUsage


async def embed(
    request: web.Request, model_name: str | None, call: Embed, tasks: Sequence[Task] = (Task.EMBED,)
) -> tuple[EmbedderDescription, Embeddings]:
    """The model that answered, which has one of `tasks`, and its vector for each input."""
    model, _ = await request.app[REGISTRY].find(model_name, tasks)
    with Visit(request, model.id) as visit:
        with visit.loading():
            description = await model.use(EmbedderDescription, tasks)
        visit.is_sent, sent_at = True, time.monotonic()
        result = await model.embed(call.model_copy(update={"origin": visit.origin}))
        visit.record.note_run(sent_at, result.prompt_tokens)
    return description, result


@documented(body=EmbeddingRequest, reply=EmbeddingList)
async def create_embeddings(request: web.Request) -> web.StreamResponse:
    """Returns a vector for each input."""
    body = await read_body(request, EmbeddingRequest)
    call = body.as_call(listed(body.input), dimensions=body.dimensions)
    model, result = await embed(request, body.model, call)
    as_floats = body.encoding_format == "float"
    if len(result.vectors) <= _MAX_INLINE_VECTORS:
        return json_reply(_render(model.model_id, result, as_floats))
    return json_reply(await asyncio.to_thread(_render, model.model_id, result, as_floats))


def _render(model_id: str, result: Embeddings, as_floats: bool) -> bytes:
    vectors: Sequence[list[float] | str] = result.as_floats() if as_floats else result.vectors
    data = [Embedding(index=index, embedding=vector) for index, vector in enumerate(vectors)]
    reply = EmbeddingList(model=model_id, data=data, usage=EncoderUsage.of(result))
    return reply.model_dump_json().encode()


routes = [web.post("/v1/embeddings", create_embeddings)]
