"""Drops a conversation's oldest turns, or tokens, until the rest fits."""

from itertools import takewhile

from aiohttp import web

from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions
from despina_gateway.generation import count_tokens, describe

#: Without a token limit, one part in this many of the context is left for the reply.
_REPLY_SHARE = 8
#: Models lean on a text's first tokens, such as the BOS, so those stay.
_NUM_LEADING_TOKENS = 4


async def truncated(
    http_request: web.Request, model_name: str | None, request: GenerationRequest
) -> GenerationRequest:
    """If even the last turn is too long, that is returned, and is refused as too long."""
    messages = request.messages or []
    # A result is never parted from its call.
    starts = [at for at, message in enumerate(messages) if message.role in ("user", "assistant")]
    if len(starts) < 2 or request.options.truncate_prompt_tokens is not None:
        return request
    context_length = (await describe(http_request, model_name)).max_model_len
    if await count_tokens(http_request, model_name, request) < context_length:
        return request
    room = _room(context_length, request.options)

    def from_turn(index: int) -> GenerationRequest:
        return request.model_copy(update={"messages": _from(messages, starts[index])})

    first, last = 0, len(starts) - 1
    while first < last:
        middle = (first + last) // 2
        if await count_tokens(http_request, model_name, from_turn(middle)) <= room:
            last = middle
        else:
            first = middle + 1
    return from_turn(first)


def truncated_history(
    history: list[int], num_new: int, context_length: int, options: GenerationOptions
) -> list[int]:
    """What stays of the tokens that come before `num_new` more."""
    if (length := len(history) + num_new) < context_length:
        return history
    surplus = length - _room(context_length, options)
    return history[:_NUM_LEADING_TOKENS] + history[_NUM_LEADING_TOKENS + surplus :]


def _room(context_length: int, options: GenerationOptions) -> int:
    """For a prompt that has to be cut."""
    wanted = options.max_tokens or context_length // _REPLY_SHARE
    return context_length - min(wanted, context_length // 2)


def _from(messages: list[Message], start: int) -> list[Message]:
    """The instructions stay, and so does the task that an agent is in the middle of."""
    instructions = takewhile(lambda message: message.role in ("system", "developer"), messages)
    asked = [message for message in messages[:start] if message.role == "user"]
    task = [] if messages[start].role == "user" else asked[-1:]
    return [*instructions, *task, *messages[start:]]
