"""POST /tokenize and /detokenize, in vLLM's shapes."""

from typing import Self

from aiohttp import web
from pydantic import BaseModel, Field, model_validator

from despina.protocol.calls import Detokenize, GenerationRequest, Tokenize
from despina.protocol.options import TokenIds
from despina.protocol.replies import Text, Tokens
from despina_gateway.api.chat_completions import Messages
from despina_gateway.api.openapi import documented
from despina_gateway.generation import ask, describe
from despina_gateway.translation.bodies import Body, GenerationBody, read_body
from despina_gateway.translation.replies import json_reply


class TokenizeRequest(GenerationBody):
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = Field(False, description="Also return each token's piece.")

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("Give exactly one of 'prompt' and 'messages'")
        return self


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    tokens: TokenIds = Field([])


class Detokenized(BaseModel):
    prompt: str


@documented(body=TokenizeRequest, reply=Tokenized)
async def tokenize(request: web.Request) -> web.StreamResponse:
    """Returns the tokens that the model would be given for a prompt or a conversation."""
    body = await read_body(request, TokenizeRequest)
    call = GenerationRequest(prompt=body.prompt, messages=body.messages, options=body.options)
    query = Tokenize(request=call, with_pieces=body.return_token_strs)
    tokens = await ask(request, body.model, query, Tokens)
    description = await describe(request, body.model)
    tokenized = Tokenized(
        count=len(tokens.token_ids),
        max_model_len=description.max_model_len,
        tokens=tokens.token_ids,
        token_strs=tokens.pieces,
    )
    return json_reply(tokenized)


@documented(body=DetokenizeRequest, reply=Detokenized)
async def detokenize(request: web.Request) -> web.StreamResponse:
    """Returns the text of token ids."""
    body = await read_body(request, DetokenizeRequest)
    text = await ask(request, body.model, Detokenize(token_ids=body.tokens), Text)
    return json_reply(Detokenized(prompt=text.text))


routes = [web.post("/tokenize", tokenize), web.post("/detokenize", detokenize)]
