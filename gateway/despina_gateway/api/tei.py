"""POST /embed and /rerank, in the shapes of Hugging Face's Text Embeddings Inference."""

import asyncio
from typing import ClassVar, Literal, Self

from aiohttp import web
from pydantic import BaseModel, Field, RootModel, model_validator

from despina.errors import invalid
from despina_gateway.api.embeddings import EncoderRequest, Inputs, embed, listed
from despina_gateway.api.openapi import documented
from despina_gateway.api.scores import (
    Documents,
    RerankReply,
    RerankRequest,
    Texts,
    naming_inputs,
    rank,
)
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.replies import json_reply


class _Truncating(EncoderRequest):
    truncate: bool = Field(True, description="Cut an input that is too long.")
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def apply_truncation(self) -> None:
        if self.truncate and self.truncate_prompt_tokens is None:
            self.truncate_prompt_tokens = -1
        if self.truncation_direction:
            self.truncation_side = (
                "left" if self.truncation_direction.lower() == "left" else "right"
            )


class TeiEmbedRequest(_Truncating):
    UNSUPPORTED: ClassVar = EncoderRequest.UNSUPPORTED | {
        "prompt_name": (None, "put the prompt before each text"),
    }

    inputs: Inputs
    normalize: bool = True
    dimensions: int | None = Field(None, ge=1, description="Cut each vector to this length.")


class TeiEmbedReply(RootModel[list[list[float]]]):
    pass


class EitherRerankRequest(RerankRequest, _Truncating):
    """With `documents` it is vLLM's request, and with `texts` that of Text Embeddings Inference."""

    documents: Documents = Field([])
    texts: Texts = Field([], description="In the place of `documents`.")
    raw_scores: bool = Field(False, description="Logits, and not scores from 0 to 1.")
    return_text: bool = False

    @model_validator(mode="after")
    def _in_vllms_terms(self) -> Self:
        given = self.model_fields_set.copy()
        if given.isdisjoint(("documents", "texts")):
            raise invalid("Give 'documents' or 'texts', with at least one item.", "documents")
        is_tei = "documents" not in given
        # vLLM's defaults stand for its own request, but what that asks for is still done.
        self.truncate &= is_tei or "truncate" in given
        self.apply_truncation()
        if self.use_activation is None and (is_tei or "raw_scores" in given):
            self.use_activation = not self.raw_scores
        return self


class TeiRank(BaseModel):
    index: int
    text: str | None = Field(exclude_if=lambda text: text is None)
    score: float


class EitherRerankReply(RootModel[RerankReply | list[TeiRank]]):
    pass


@documented(body=TeiEmbedRequest, reply=TeiEmbedReply)
async def embed_inputs(request: web.Request) -> web.StreamResponse:
    """Returns a bare list of vectors, one for each input."""
    body = await read_body(request, TeiEmbedRequest)
    body.apply_truncation()
    fields = {"dimensions": body.dimensions, "use_activation": body.normalize}
    with naming_inputs("inputs"):
        _, result = await embed(request, body.model, body.as_call(listed(body.inputs), **fields))
    return await asyncio.to_thread(lambda: json_reply(TeiEmbedReply(result.as_floats())))


@documented(body=EitherRerankRequest, reply=EitherRerankReply)
async def rerank(request: web.Request) -> web.StreamResponse:
    """Orders documents or texts by how well they answer a query, the best first."""
    body = await read_body(request, EitherRerankRequest)
    if "documents" in body.model_fields_set:
        return json_reply(await rank(request, body))
    body.documents, body.return_documents = listed(body.texts), body.return_text
    with naming_inputs("texts"):
        reply = await rank(request, body)
    ranks = [
        TeiRank(
            index=each.index,
            text=each.document.text if each.document else None,
            score=each.relevance_score,
        )
        for each in reply.results
    ]
    return json_reply(EitherRerankReply(ranks))


routes = [web.post("/embed", embed_inputs), web.post("/rerank", rerank)]
