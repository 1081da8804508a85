"""The answers to a gateway's queries."""

import base64
from array import array
from functools import reduce
from typing import Any, Literal

from pydantic import BaseModel, Field

from despina.errors import invalid
from despina.formats.embedding import Pooling
from despina.formats.tasks import Task
from despina.protocol.messages import NOUNS, Image


class Described(BaseModel):
    """What `Describe` is answered with, whatever the kind of model."""

    protocol_version: int
    model_id: str
    task: Task = Task.GENERATE
    adapters: list[str] = []
    quantization: str
    max_model_len: int


class Description(Described):
    """All that a gateway on another host needs to know about a decoder."""

    kind: Literal["description"]
    task_ids: list[str]
    runner: str
    kv_cache_dtype: str
    stage_layers: list[int] = Field([], description="In a pipeline, each stage's layers.")
    weights_bytes: int = Field(0, description="In memory. 0: another Triton model holds them.")
    kv_cache_bytes: int = Field(0, description="The KV pool's budget.")
    vocab_size: int
    max_output_tokens: int
    max_num_seqs: int
    max_queue_depth: int
    max_logprobs: int
    max_images: int | None = Field(None, description="In one prompt. None: it reads only text.")
    can_hear: bool = Field(False, description="A chat may have recordings.")
    model_type: str = ""
    has_chat_template: bool
    can_think: bool = False
    can_infill: bool = False
    chat_formats: str = Field("", description="Its tool and reasoning formats, in words.")
    default_sampling: str = Field("", description="For a request with no options, in words.")
    has_hidden_states: bool
    batch_invariant: bool = Field(description="No load changes its answers.")

    def check_media(self, media: list[Image]) -> None:
        if not self.can_hear and any(each.kind == "audio" for each in media):
            raise invalid(
                f"{self.model_id} cannot hear, but the request has a recording. Send its "
                "transcript, or serve a Gemma 4 that has an audio tower."
            )
        if media and self.max_images is None:
            raise invalid(
                f"{self.model_id} reads only text, but the request has {NOUNS[media[0].kind]}. "
                "Leave it out, or serve a vision model's checkpoint on the paged runner."
            )
        if len(media) > (self.max_images or 0):
            noun = "images" if all(each.kind == "image" for each in media) else "media"
            raise invalid(
                f"The prompt has {len(media)} {noun}, but this server takes at most "
                f"{self.max_images}. Send fewer, or raise --limit-mm-per-prompt."
            )


class EmbedderDescription(Described):
    kind: Literal["embedder"]
    task: Task = Task.EMBED
    dimensions: int
    pooling: list[Pooling]
    normalize: bool
    labels: list[str] = []


class Opened(BaseModel):
    """The first event on a stream."""

    kind: Literal["opened"]
    instance_id: str = Field(description="New at each load, so it tells replicas apart.")
    description: Description | EmbedderDescription


class Totals(BaseModel):
    """Counted since the decoder was loaded, for gateway and direct callers alike."""

    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = Field(0, description="Prompt tokens looked up.")
    prefix_cache_hits: int = Field(0, description="Prompt tokens found.")
    disk_cache_hits: int = Field(0, description="Further prompt tokens, read from disk.")
    encoded_tiles: int = Field(0, description="Of images, by its vision tower.")
    preemptions: int = 0
    drafts_offered: int = 0
    drafts_accepted: int = 0
    remote_prefills: int = Field(0, description="Prompts that a prefill peer computed.")
    remote_prefill_fallbacks: int = Field(0, description="Those that it was asked for in vain.")


class Histogram(BaseModel):
    counts: list[int] = Field(description="For each bucket alone; the last has no bound.")
    sum: float = 0.0


class RequestTotals(BaseModel):
    """The requests that a model has ended since it was loaded; see `despina.telemetry`."""

    finished: dict[str, int] = Field({}, description="Choices, by vLLM's reason.")
    failed: dict[str, int] = Field({}, description="By error code.")
    histograms: dict[str, Histogram] = {}


class Status(BaseModel):
    """An embedder has no sessions, blocks or generated tokens, and leaves those at zero."""

    kind: Literal["status"]
    version: str = Field("1", description="The model's, in Triton.")
    healthy: bool = Field(True, description="False when the engine has died or is stuck in a step.")
    is_sleeping: bool = False
    num_running: int = Field(0, description="Requests, like `num_waiting`.")
    num_waiting: int = 0
    idle_seconds: float = Field(0.0, description="Since its load or last request. 0 while busy.")
    num_sessions: int = 0
    num_blocks: int = 0
    num_used_blocks: int = Field(0, description="Held by live requests.")
    num_cached_blocks: int = Field(0, description="Held by none, but kept for their prefix.")
    num_pinned_blocks: int = Field(0, description="Kept for good, for task prompts.")
    block_size: int = 0
    block_bytes: int = Field(0, description="The unit of these counts, which include state.")
    state_bytes: int = Field(0, description="Recurrent state of live requests and task prompts.")
    snapshot_bytes: int = Field(0, description="Recurrent state that is kept for its prefix.")
    tokens_per_second: float = Field(0.0, description="Generated, over the last few seconds.")
    batch_utilization: float = Field(0.0, description="Running sequences over `--max-num-seqs`.")
    totals: Totals = Totals()
    requests: RequestTotals = RequestTotals()

    def counts_only(self) -> "Status":
        """What stays true once the model has been unloaded."""
        return Status.model_validate(
            self.model_dump(include={"kind", "version", "totals", "requests"})
        )


class Report(BaseModel):
    """One version of a Triton model. Its counts cover every time that it has been loaded."""

    name: str
    is_loaded: bool
    status: Status


def combined(statuses: list[Status]) -> Status:
    """The last one, with the health, the load and the counts of them all."""
    summed = {"num_running", "num_waiting", "totals", "requests"}
    return Status.model_validate(
        statuses[-1].model_dump()
        | reduce(_plus, (each.model_dump(include=summed) for each in statuses))
        | {
            "healthy": all(each.healthy for each in statuses),
            "idle_seconds": min(each.idle_seconds for each in statuses),
        }
    )


def _plus(first: Any, second: Any) -> Any:
    """Adds up the numbers that are in the same place."""
    if isinstance(first, dict):
        return (
            first | second | {key: _plus(first[key], second[key]) for key in first.keys() & second}
        )
    return list(map(_plus, first, second)) if isinstance(first, list) else first + second


def session_prefix(session_id: str) -> str:
    """Callers may choose their own ids, so even a short one is never shown whole."""
    return session_id[: min(8, len(session_id) // 2)]


class SessionUse(BaseModel):
    id_prefix: str
    num_blocks: int


class Inspection(BaseModel):
    """For the debug routes. It holds no prompt text and no whole session id."""

    kind: Literal["inspection"]
    settings: dict[str, Any]
    sessions: list[SessionUse]
    trace: dict[str, Any] = Field(description="The latest steps, as Chrome trace events.")


class Tokens(BaseModel):
    kind: Literal["tokens"]
    token_ids: list[int]
    pieces: list[str] | None = None


class Text(BaseModel):
    kind: Literal["text"]
    text: str


class Embeddings(BaseModel):
    kind: Literal["embeddings"]
    vectors: list[str] = Field(description="Each as the base64 of its little-endian float32s.")
    prompt_tokens: int

    def as_floats(self) -> list[list[float]]:
        return [array("f", base64.b64decode(vector)).tolist() for vector in self.vectors]


Result = (
    Description | EmbedderDescription | Opened | Status | Inspection | Tokens | Text | Embeddings
)
