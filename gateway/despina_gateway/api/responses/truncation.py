"""`truncation: auto`, which drops a conversation's oldest turns until the rest fits."""

from collections.abc import Awaitable, Callable
from itertools import takewhile

from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Message

#: Without `max_output_tokens`, one part in this many of the context is left for the reply.
_REPLY_SHARE = 8


async def truncated(
    request: GenerationRequest,
    context_length: int,
    count_tokens: Callable[[GenerationRequest], Awaitable[int]],
) -> GenerationRequest:
    """If even the last turn is too long, that is returned, and is refused as too long."""
    if await count_tokens(request) < context_length:
        return request
    wanted = request.options.max_tokens or context_length // _REPLY_SHARE
    room = context_length - min(wanted, context_length // 2)
    messages = request.messages or []
    # A result is never parted from its call.
    starts = [at for at, message in enumerate(messages) if message.role in ("user", "assistant")]

    def from_turn(index: int) -> GenerationRequest:
        return request.model_copy(update={"messages": _from(messages, starts[index])})

    first, last = 0, len(starts) - 1
    while first < last:
        middle = (first + last) // 2
        if await count_tokens(from_turn(middle)) <= room:
            last = middle
        else:
            first = middle + 1
    return from_turn(first) if starts else request


def _from(messages: list[Message], start: int) -> list[Message]:
    """The instructions stay, and so does the task that an agent is in the middle of."""
    instructions = takewhile(lambda message: message.role in ("system", "developer"), messages)
    asked = [message for message in messages[:start] if message.role == "user"]
    task = [] if messages[start].role == "user" else asked[-1:]
    return [*instructions, *task, *messages[start:]]
