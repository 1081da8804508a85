"""Anthropic's Messages API: /v1/messages."""

from aiohttp import web
from pydantic import BaseModel

from despina_gateway.api.messages.reply import AssistantMessage, MessageTranslation
from despina_gateway.api.messages.request import CountRequest, MessagesRequest
from despina_gateway.api.openapi import documented
from despina_gateway.generation import count_tokens
from despina_gateway.translation.bodies import read_body
from despina_gateway.translation.relay import relay
from despina_gateway.translation.replies import json_reply


class TokenCount(BaseModel):
    input_tokens: int


@documented(body=MessagesRequest, reply=AssistantMessage, streams=True)
async def create_message(request: web.Request) -> web.StreamResponse:
    """Answers a conversation, in the shape of Anthropic's Messages API."""
    body = await read_body(request, MessagesRequest)
    return await relay(request, body, [body.call()], MessageTranslation(body))


@documented(body=CountRequest, reply=TokenCount)
async def count_input_tokens(request: web.Request) -> web.StreamResponse:
    """Counts the tokens that a conversation and its tools would take."""
    body = await read_body(request, CountRequest)
    return json_reply(TokenCount(input_tokens=await count_tokens(request, body.model, body.call())))


routes = [
    web.post("/v1/messages", create_message),
    web.post("/v1/messages/count_tokens", count_input_tokens),
]
