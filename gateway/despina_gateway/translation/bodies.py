"""Reads a request's JSON body, and what all generation routes' bodies have in common."""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

from aiohttp import web
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    WrapValidator,
    model_validator,
)

from despina.aliases import agreed_value, names_by_field
from despina.errors import RequestError, invalid, refusing_invalid
from despina.protocol.dialects import (
    DIALECT_NAMES,
    in_our_terms,
    names_of_option,
    with_nested_options,
)
from despina.protocol.json_input import parse_json
from despina.protocol.limits import MAX_NAME_LENGTH, MAX_REQUEST_BYTES
from despina.protocol.messages import SpellChecked
from despina.protocol.near_misses import refuse_near_misses
from despina.protocol.options import OPTION_NAMES, GenerationOptions
from despina_gateway.state import SETTINGS

ModelT = TypeVar("ModelT", bound=BaseModel)

# Checking a larger body takes long enough for other clients' streams to feel it.
_MAX_INLINE_BYTES = 2**18

_GRPC_ONLY = "tensors are returned only over Triton's gRPC port"
_NO_PLUGINS = "this server has no such extension"


async def read_body(request: web.Request, kind: type[ModelT]) -> ModelT:
    data = await _receive(request)
    if len(data) <= _MAX_INLINE_BYTES:
        return _parse(data, kind)
    return await asyncio.to_thread(_parse, data, kind)


async def _receive(request: web.Request) -> bytes:
    """Unlike `request.read`, this refuses a declared excess unread, and does not wait for ever."""
    patience = request.app[SETTINGS].stalled_reader_timeout
    data = bytearray()
    while (size := max(len(data), request.content_length or 0)) <= MAX_REQUEST_BYTES:
        try:
            async with asyncio.timeout(patience):
                piece = await request.content.readany()
        except TimeoutError:
            raise invalid(f"The request body stopped arriving for {patience:g} seconds.") from None
        if not piece:
            return bytes(data)
        data += piece
    raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, size)


def _parse(data: bytes, kind: type[ModelT]) -> ModelT:
    fields = parse_json(data, "the request body")
    if not isinstance(fields, dict):
        raise invalid("The request body must be a JSON object.")
    with refusing_invalid():
        return kind.model_validate(fields)


def expecting(shapes: str) -> WrapValidator:
    """For a union, whose own errors would each speak of one member only."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"it must be {shapes}") from None

    return WrapValidator(validate)


class Body(SpellChecked):
    model: str | None = Field(
        None, max_length=MAX_NAME_LENGTH, description="A model or adapter. Unset: the default."
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_empty(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """An empty list counts as absent, but its sender must not be told that it is missing."""
        for name, field in cls.model_fields.items():
            for spelling in names_by_field(cls).get(name, (name,)) if field.is_required() else ():
                if fields.get(spelling) == []:
                    raise invalid(f"'{spelling}' is empty. Give it at least one item.", spelling)
        return fields


class GenerationBody(Body):
    """A route's own fields. Any generation option may stand beside them, under its own name."""

    model_config = ConfigDict(extra="allow")

    #: Fields that we know and cannot honour, each with the reason.
    UNSUPPORTED: ClassVar[dict[str, str]] = {
        "return_logits": _GRPC_ONLY,
        "select_tokens_id": _GRPC_ONLY,
        "return_hidden_states": _GRPC_ONLY,
        "return_all_probs": _GRPC_ONLY,
        "chat_template": "start the server with --chat-template",
        "prompt_embeds": "send text or token ids",
        "structural_tag": "use structured_outputs",
        "guided_whitespace_pattern": "use a grammar in structured_outputs",
        "kv_transfer_params": _NO_PLUGINS,
        "vllm_xargs": _NO_PLUGINS,
        # A route that has a field of one of these names reads it, and it never comes here.
        "messages": "send a conversation to /v1/chat/completions or /api/chat",
        "prompt": "send it as a user's message",
        "input": "it belongs to /v1/responses",
        "system": "send it as a system message",
        "instructions": "send them as a system message",
        "images": "put them in a message",
        "suffix": "it belongs to /v1/completions",
    }

    #: For an option, the route's own field that sets it, so that errors name what was sent.
    SPELLINGS: ClassVar[dict[str, str]] = {}

    stream: bool = Field(
        False,
        validation_alias=AliasChoices("stream", "is_streaming"),
        description="Reply with server-sent events.",
    )

    _options: GenerationOptions = PrivateAttr()

    @classmethod
    @cache
    def known_names(cls) -> frozenset[str]:
        own = super().known_names()
        return own.union(OPTION_NAMES, DIALECT_NAMES, cls.UNSUPPORTED, ["options"])

    @property
    def options(self) -> GenerationOptions:
        return self._options

    def translate(self, options: dict[str, Any]) -> None:
        """Adds to `options` what the route's own fields ask for. None means absent."""

    def set_option(self, options: dict[str, Any], name: str, value: Any) -> None:
        """From the route's own field for it, which the option's other names must not contradict."""
        given = {each: options.pop(each) for each in names_of_option(name) if each in options}
        options[name] = agreed_value({self.SPELLINGS.get(name, name): value} | given)

    def respell(self, error: RequestError) -> None:
        field = self.SPELLINGS.get((error.param or "").partition(".")[0])
        if field in self.model_fields_set:
            error.param = field

    @model_validator(mode="after")
    def _gather_options(self) -> Self:
        extra = with_nested_options(self.model_extra or {})
        refuse_near_misses(dict.fromkeys(self.model_fields_set) | extra, self.known_names())
        others = in_our_terms(extra)
        for name, reason in self.UNSUPPORTED.items():
            # Not `in`, to which a count of 0 is False.
            if (value := others.get(name, False)) is not False and value != "":
                raise invalid(f"'{name}' is not supported here: {reason}.", name)
        options = {name: others[name] for name in OPTION_NAMES.intersection(others)}
        if not self.stream:
            # A plain reply is folded from deltas, and is the whole text either way.
            options.pop("return_incremental", None)
            options.pop("return_progress", None)
        self.translate(options)
        with refusing_invalid():
            self._options = GenerationOptions.model_validate(options)
        return self
