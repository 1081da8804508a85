"""What the gateway asks of a decoder. Internal, and versioned by `PROTOCOL_VERSION`.

Each call is one Triton request whose `despina_call` tensor holds the call as JSON. Each response
holds a JSON list of events in its `despina_events` tensor.

Generations are multiplexed on a stream, which `Open` begins. The responses to that one request
carry the events of all its generations, an engine step at a time, which costs a quarter of what a
response for each token does. `Close` cancels what is left and ends the `Open` request; so does a
gRPC cancel. `Generate`, `Cancel` and `Close` get no response, except for an empty list from a
decoder that does not have their stream. Every other call stands alone, and gets one response with a
`Reply` or `Failed`.

A `LeaseCall` comes from a decoder that has another compute its prompt. Its one response has the
`despina_kv` tensor, empty except for `ReadBlocks`, or is a Triton error.

An embedder takes `Embed` in the place of `Generate`. It answers `Describe`, `GetStatus` and
`Inspect` as a decoder does, so loading and supervision need not tell the two apart.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from despina.errors import invalid, refusing_invalid
from despina.protocol.limits import MAX_CONTEXT_FILES, MAX_EMBEDDED_INPUTS, MAX_MESSAGES
from despina.protocol.messages import Image, Images, Input, Message, Name
from despina.protocol.options import GenerationOptions, TokenIds
from despina.protocol.speech import Audio

PROTOCOL_VERSION = 7

#: A stream is never silent for longer than this while its decoder lives.
HEARTBEAT_SECONDS = 1.0

TRACE_HEADERS = ("traceparent", "tracestate")


class ContextFile(Input):
    filename: str = "file"
    text: str = ""


ContextFiles = Annotated[list[ContextFile], Field(max_length=MAX_CONTEXT_FILES, fail_fast=True)]


class Infill(BaseModel):
    """The reply is to go between the prompt and this suffix."""

    suffix: str
    files: ContextFiles = Field([], description="Parts of other files, the oldest first.")


class Origin(BaseModel):
    """Where a request came from, for its record. It never changes the answer."""

    via: Literal["gateway", "triton", "python"] = "python"
    request_id: str = Field("", description="The caller's own, which need not be unique.")
    trace_headers: dict[str, str] = Field({}, description="Those of `TRACE_HEADERS` that it had.")
    loading_ms: float = Field(0, ge=0, le=1e9, description="How long it waited for its model.")


class GenerationRequest(BaseModel):
    """The one request type. Every route, and every direct Triton call, is translated to it."""

    prompt: str | TokenIds | None = None
    messages: list[Message] | None = Field(
        None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True
    )
    images: Images = Field([], description="Those of a raw prompt; messages hold their own.")
    audio: Audio | None = Field(None, description="To transcribe. The prompt is what went before.")
    infill: Infill | None = None
    history: TokenIds = Field([], description="An earlier exchange, which goes before the prompt.")
    options: GenerationOptions = GenerationOptions()
    echo: bool = Field(False, description="Put the prompt's text in the `Accepted` event.")
    session_id: Name | None = None
    batch_id: Name | None = Field(None, description="Equal for the prompts of one HTTP request.")
    origin: Origin = Origin()

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give exactly one of a prompt and messages")
        return self

    def with_options(self, **changes: object) -> Self:
        return self.model_copy(update={"options": self.options.model_copy(update=changes)})

    @property
    def all_images(self) -> list[Image]:
        return [*self.images, *(each for message in self.messages or [] for each in message.images)]


class Open(BaseModel):
    """Its first response is a `Reply` with `Opened`."""

    op: Literal["open"] = "open"
    stream: Name


class Close(BaseModel):
    op: Literal["close"] = "close"
    stream: Name


class Generate(BaseModel):
    """Starts a generation. On the stream it ends with exactly one `Done` or `Failed`."""

    op: Literal["generate"] = "generate"
    stream: Name
    id: Name
    request: GenerationRequest
    #: The options that are left out, since they are those of the stream's last request. So a
    #: batch's options, which may be megabytes, are sent and parsed once.
    repeated: list[str] = []

    @classmethod
    def after(
        cls, last: GenerationRequest | None, stream: str, id: str, request: GenerationRequest
    ) -> Self:
        if not (last and last.batch_id and last.batch_id == request.batch_id):
            return cls(stream=stream, id=id, request=request)
        given, before = _given_options(request), _given_options(last)
        repeated = [name for name in given if name in before and given[name] is before[name]]
        rest = {name: value for name, value in given.items() if name not in repeated}
        request = request.model_copy(update={"options": GenerationOptions.model_construct(**rest)})
        return cls(stream=stream, id=id, request=request, repeated=repeated)

    def whole_request(self, last: GenerationRequest | None) -> GenerationRequest:
        if not self.repeated:
            return self.request
        before = _given_options(last) if last and last.batch_id == self.request.batch_id else {}
        if not before.keys() >= set(self.repeated):
            raise invalid("The first prompt of this batch was refused.")
        return self.request.with_options(**{name: before[name] for name in self.repeated})


def _given_options(request: GenerationRequest) -> dict[str, Any]:
    return {name: getattr(request.options, name) for name in request.options.model_fields_set}


class Cancel(BaseModel):
    """Ends a request with `Failed(cancelled)`. Harmless if it has already ended."""

    op: Literal["cancel"] = "cancel"
    stream: Name
    id: Name


class Describe(BaseModel):
    """Replies with a `Description`."""

    op: Literal["describe"] = "describe"


class GetStatus(BaseModel):
    """Replies with a `Status`."""

    op: Literal["status"] = "status"


class Inspect(BaseModel):
    """Replies with an `Inspection`."""

    op: Literal["inspect"] = "inspect"


class Tokenize(BaseModel):
    """Replies with the `Tokens` that the request's prompt would have."""

    op: Literal["tokenize"] = "tokenize"
    request: GenerationRequest
    with_pieces: bool = False


class Detokenize(BaseModel):
    """Replies with `Text`."""

    op: Literal["detokenize"] = "detokenize"
    token_ids: TokenIds


class DropSession(BaseModel):
    """Lets a session's blocks age like any others. Replies with a `Status`."""

    op: Literal["drop_session"] = "drop_session"
    session_id: Name


class SaveCache(BaseModel):
    """Writes the cached KV to disk, if it is offloaded there. Replies with a `Status`."""

    op: Literal["save_cache"] = "save_cache"


class SetKvBudget(BaseModel):
    """The decoder's share, as other models come and go. Replies with a `Status`."""

    op: Literal["set_kv_budget"] = "set_kv_budget"
    num_bytes: int = Field(ge=0)


class Sleep(BaseModel, extra="forbid"):
    """Replies with a `Status`, once the decoder is asleep."""

    op: Literal["sleep"] = "sleep"
    level: int = Field(1, ge=0, le=2, description="0 only stops the work, and keeps the memory.")
    mode: Literal["abort", "wait", "keep"] = Field("abort", description="For requests in hand.")


class WakeUp(BaseModel, extra="forbid"):
    """Replies with a `Status`. The decoder sleeps on until both its parts have been woken."""

    op: Literal["wake_up"] = "wake_up"
    tags: list[Literal["weights", "kv_cache", "scheduling"]] = Field([], description="None is all.")


class Shaping(BaseModel):
    """How an input to an embedding model becomes its tokens."""

    truncate_prompt_tokens: int | None = Field(
        None, description="Cut each input to this many tokens; -1 is the model's limit."
    )
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut.")
    add_special_tokens: bool = Field(True, description="Add [CLS], [SEP] or the like if absent.")


class Embed(BaseModel):
    """On the stream it ends with the last `Embedded`, or with a `Failed`."""

    op: Literal["embed"] = "embed"
    #: The stream fills in these two.
    stream: str = ""
    id: str = ""
    inputs: list[str | TokenIds] = Field(
        min_length=1, max_length=MAX_EMBEDDED_INPUTS, fail_fast=True
    )
    queries: list[str] = Field([], description="A reranker's: one for all texts, or one for each.")
    shaping: Shaping = Shaping()
    max_text_tokens: int | None = Field(None, ge=1, description="Each text is first cut to this.")
    use_activation: bool | None = Field(None, description="Unset: as the model's files say.")
    dimensions: int | None = Field(None, ge=1)
    origin: Origin = Origin()


class Prefill(BaseModel):
    """From another decoder: compute these whole blocks of a prompt, and keep them under a lease."""

    op: Literal["prefill"] = "prefill"
    lease: Name
    #: Equal on two decoders only if they write the same bytes of KV for the same tokens.
    fingerprint: str
    token_ids: TokenIds
    adapter: Name | None = None
    cache_salt: Name | None = None
    priority: int = 0
    seconds: float = Field(gt=0, le=3600, description="The lease ends by itself after this long.")


class ReadBlocks(BaseModel):
    """Answered with a `despina_kv` tensor, as soon as these blocks of the lease are computed."""

    op: Literal["load"] = "load"
    lease: Name
    group: int = Field(0, ge=0)
    first_block: int = Field(ge=0)
    num_blocks: int = Field(ge=1)


class Finish(BaseModel):
    """Ends a lease. Harmless if it has already ended."""

    op: Literal["finish"] = "finish"
    lease: Name


LeaseCall = Prefill | ReadBlocks | Finish
Query = (
    Describe
    | GetStatus
    | Inspect
    | Tokenize
    | Detokenize
    | DropSession
    | SaveCache
    | SetKvBudget
    | Sleep
    | WakeUp
)
Call = Open | Close | Generate | Embed | Cancel | Query | LeaseCall

_CALLS: TypeAdapter[Call] = TypeAdapter(Annotated[Call, Field(discriminator="op")])


def encode_call(call: Call) -> bytes:
    # Unset options must stay unset, so that the model's own defaults can fill them.
    call.model_fields_set.add("op")
    return _CALLS.dump_json(call, exclude_unset=True)


def decode_call(payload: bytes) -> Call:
    with refusing_invalid():
        return _CALLS.validate_json(payload)
