"""Drops a conversation's oldest turns, or tokens, until the rest fits."""

import logging

from aiohttp import web

from despina.errors import RequestError, context_length_error
from despina.protocol.calls import GenerationRequest
from despina.protocol.messages import Message
from despina.protocol.options import GenerationOptions
from despina_gateway.generation import count_tokens, describe

logger = logging.getLogger(__name__)

#: Without a token limit, one part in this many of the context is left for the reply.
_REPLY_SHARE = 8


async def truncated(
    http_request: web.Request, model_name: str | None, request: GenerationRequest, num_ctx: int = 0
) -> GenerationRequest:
    """If even the last turn is too long, that is returned, and is refused as too long."""
    messages = request.messages or []
    # A result is never parted from its call.
    starts = [at for at, message in enumerate(messages) if message.role in ("user", "assistant")]
    if len(starts) < 2 or request.options.truncate_prompt_tokens is not None:
        return request
    context_length = (await describe(http_request, model_name)).max_model_len
    if (length := await count_tokens(http_request, model_name, request)) < context_length:
        return request
    check_context_asked_for(length, context_length, num_ctx)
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
    kept = from_turn(first)
    _log_cut(length, context_length, len(messages) - len(kept.messages or []), "messages")
    return kept


def check_context_asked_for(length: int, context_length: int, num_ctx: int) -> None:
    """A caller that counts on more context than there is must not lose a part of its prompt."""
    if num_ctx > context_length <= length:
        error = context_length_error(length, context_length)
        raise RequestError(
            error.code,
            f"{error.message} The 'num_ctx' of {num_ctx} cannot be had. Shorten the prompt, or "
            f"lower 'num_ctx' to {context_length} to let its oldest part be left out.",
            "num_ctx",
        )


def truncated_history(
    history: list[int], num_new: int, context_length: int, options: GenerationOptions, num_keep: int
) -> list[int]:
    """What stays of the tokens that come before `num_new` more. A `num_keep` of -1 is all."""
    if (length := len(history) + num_new) < context_length or num_keep < 0:
        return history
    surplus = length - _room(context_length, options)
    kept = history[:num_keep] + history[num_keep + surplus :]
    _log_cut(length, context_length, len(history) - len(kept), "tokens")
    return kept


def _log_cut(length: int, context_length: int, count: int, unit: str) -> None:
    logger.warning(
        "A prompt of %d tokens does not fit a context of %d, so its oldest %d %s are left out.",
        *(length, context_length, count, unit),
    )


def _room(context_length: int, options: GenerationOptions) -> int:
    """For a prompt that has to be cut."""
    wanted = options.max_tokens or context_length // _REPLY_SHARE
    return context_length - min(wanted, context_length // 2)


def _from(messages: list[Message], start: int) -> list[Message]:
    """All instructions stay, and so does the task that an agent is in the middle of."""
    task = max((at for at in range(start + 1) if messages[at].role == "user"), default=start)
    return [
        message
        for at, message in enumerate(messages)
        if at >= start or at == task or message.role in ("system", "developer")
    ]
