"""POST /v1/rerank, /score and /classify, in vLLM's shapes. The first is Cohere's and Jina's."""

import asyncio
import math
import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from aiohttp import web
from pydantic import AliasChoices, BaseModel, Field, model_validator

from despina.errors import RequestError, invalid
from despina.formats.tasks import Task
from despina.protocol.limits import MAX_EMBEDDED_INPUTS
from despina.protocol.replies import Embeddings
from despina_gateway.api.embeddings import EncoderRequest, EncoderUsage, Inputs, embed, listed
from despina_gateway.api.openapi import documented
from despina_gateway.state import REGISTRY
from despina_gateway.translation.bodies import expecting, read_body
from despina_gateway.translation.replies import json_reply, new_id

#: With an embedding model, a pair's score is the cosine of its two vectors.
_SCORING_TASKS = (Task.SCORE, Task.EMBED)
_UP_TO = f"a list of up to {MAX_EMBEDDED_INPUTS:,}"
_BOUNDS = Field(min_length=1, max_length=MAX_EMBEDDED_INPUTS, fail_fast=True)
Texts = Annotated[str | Annotated[list[str], _BOUNDS], expecting(f"a string, or {_UP_TO} strings")]


class _LabelRequest(EncoderRequest):
    UNSUPPORTED: ClassVar = EncoderRequest.UNSUPPORTED | {
        "activation": (None, "set use_activation"),
        "instruction": (None, "put it in the query"),
        "max_chunks_per_doc": (None, "split long documents yourself"),
        "max_tokens_per_query": (0, "set truncate_prompt_tokens"),
        "rank_fields": (["text"], "send each document as text"),
    }

    use_activation: bool | None = Field(
        None,
        description="Probabilities if true, logits if false. Unset: as the model's files say.",
    )


class _PairsRequest(_LabelRequest):
    max_tokens_per_doc: int = Field(
        0, ge=0, description="Cut each document to this, and further if its pair would not fit."
    )

    @model_validator(mode="after")
    def _cut_to_fit(self) -> Self:
        if self.max_tokens_per_doc and self.truncate_prompt_tokens is None:
            self.truncate_prompt_tokens = -1
        return self


class Document(BaseModel):
    text: str


Documents = Annotated[
    Annotated[list[str | Document], _BOUNDS] | str,
    expecting(f"{_UP_TO} strings, or of objects with a 'text'"),
]


class RerankRequest(_PairsRequest):
    query: str
    documents: Documents
    top_n: int = Field(0, ge=0, description="How many results to return. 0 is all.")
    return_documents: bool = True


class CohereRerankRequest(RerankRequest):
    """As at Cohere, a long document is cut, and scores go from 0 to 1."""

    max_tokens_per_doc: int = Field(4096, ge=0)
    use_activation: bool = True


class RerankResult(BaseModel):
    index: int
    document: Document | None = Field(exclude_if=lambda document: document is None)
    relevance_score: float


class RerankReply(BaseModel):
    id: str = Field(default_factory=lambda: new_id("rerank-"))
    model: str
    results: list[RerankResult]
    usage: EncoderUsage


class ScoreRequest(_PairsRequest):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "text_2"))


class PairScore(BaseModel):
    object: Literal["score"] = "score"
    index: int
    score: float


class _ListReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int = Field(default_factory=lambda: int(time.time()))
    model: str
    usage: EncoderUsage


class ScoreReply(_ListReply):
    data: list[PairScore]


class ClassifyRequest(_LabelRequest):
    input: Inputs


class ClassifiedInput(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyReply(_ListReply):
    data: list[ClassifiedInput]


class _Scored(NamedTuple):
    model: str
    scores: list[float]
    usage: EncoderUsage


@documented(body=RerankRequest, reply=RerankReply)
async def rerank(request: web.Request) -> web.StreamResponse:
    """Orders documents by how well they answer a query, the best first."""
    return json_reply(await rank(request, await read_body(request, RerankRequest)))


@documented(body=CohereRerankRequest, reply=RerankReply)
async def rerank_as_cohere(request: web.Request) -> web.StreamResponse:
    """Orders documents by how well they answer a query, with Cohere's defaults."""
    return json_reply(await rank(request, await read_body(request, CohereRerankRequest)))


async def rank(request: web.Request, body: RerankRequest) -> RerankReply:
    texts = [each if isinstance(each, str) else each.text for each in listed(body.documents)]
    model, scores, usage = await _score_pairs(request, body, [body.query], texts)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        RerankResult(
            index=index,
            document=Document(text=texts[index]) if body.return_documents else None,
            # With an activation it is from 0 to 1, which a cosine may not be.
            relevance_score=min(max(scores[index], 0), 1) if body.use_activation else scores[index],
        )
        for index in best
    ]
    return RerankReply(model=model, results=results, usage=usage)


@documented(body=ScoreRequest, reply=ScoreReply)
async def score(request: web.Request) -> web.StreamResponse:
    """Scores each document against one query, or against its own."""
    body = await read_body(request, ScoreRequest)
    queries, documents = listed(body.queries), listed(body.documents)
    if len(queries) not in (1, len(documents)):
        raise invalid(
            f"There are {len(queries)} queries and {len(documents)} documents. Give one query, or "
            "one for each document.",
            "queries",
        )
    model, scores, usage = await _score_pairs(request, body, queries, documents)
    data = [PairScore(index=index, score=value) for index, value in enumerate(scores)]
    return json_reply(ScoreReply(id=new_id("score-"), model=model, data=data, usage=usage))


@documented(body=ClassifyRequest, reply=ClassifyReply)
async def classify(request: web.Request) -> web.StreamResponse:
    """Gives each input's likeliest label, and the probability of every label."""
    body = await read_body(request, ClassifyRequest)
    call = body.as_call(listed(body.input), use_activation=body.use_activation)
    model, result = await embed(request, body.model, call, (Task.CLASSIFY, Task.SCORE))

    def render() -> web.StreamResponse:
        data = [
            ClassifiedInput(
                index=index,
                label=model.labels[probs.index(max(probs))],
                probs=probs,
                num_classes=len(probs),
            )
            for index, probs in enumerate(result.as_floats())
        ]
        usage = EncoderUsage.of(result)
        return json_reply(
            ClassifyReply(id=new_id("classify-"), model=model.model_id, data=data, usage=usage)
        )

    return await asyncio.to_thread(render)


async def _score_pairs(
    request: web.Request, body: _PairsRequest, queries: list[str], documents: list[str]
) -> _Scored:
    model, _ = await request.app[REGISTRY].find(body.model, _SCORING_TASKS)
    call = body.as_call(documents, max_text_tokens=body.max_tokens_per_doc or None)
    with naming_inputs("documents"):
        if model.task is Task.EMBED:
            _, asked = await embed(request, model.id, body.as_call(queries))
            _, result = await embed(request, model.id, call)
            scores = await asyncio.to_thread(_cosines, asked, result)
            return _Scored(model.id, scores, EncoderUsage.of(asked, result))
        call = call.model_copy(update={"queries": queries, "use_activation": body.use_activation})
        _, result = await embed(request, model.id, call, _SCORING_TASKS)
    return _Scored(model.id, [value for [value] in result.as_floats()], EncoderUsage.of(result))


@contextmanager
def naming_inputs(field: str) -> Iterator[None]:
    """An error about the inputs names the field in which the caller sent them."""
    try:
        yield
    except RequestError as error:
        error.param = field if error.param in ("input", "documents") else error.param
        raise


def _cosines(queries: Embeddings, documents: Embeddings) -> list[float]:
    return [
        sum(map(operator.mul, first, second)) / (math.hypot(*first) * math.hypot(*second) or 1)
        for first, second in zip(cycle(queries.as_floats()), documents.as_floats())
    ]


routes = [
    web.post("/v1/rerank", rerank),
    web.post("/v2/rerank", rerank_as_cohere),
    *(web.post(path, score) for path in ("/score", "/v1/score")),
    web.post("/classify", classify),
]
