"""A decoder's settings. Each field is also a flag, a variable and a config key of that name.

They reach the decoder as `parameters` in its config.pbtxt, each as its JSON or as bare text.
An embedding model reads a few of them, in the same way.
"""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
)

from despina.errors import SetupError
from despina.formats.embedding import PoolerConfig
from despina.formats.manifest import Manifest
from despina.formats.tasks import Task
from despina.machine import parse_cpus
from despina.protocol.addresses import Address
from despina.protocol.limits import MAX_IMAGES
from despina.protocol.messages import SizeOptions
from despina.protocol.options import JsonText
from despina.spellings import (
    Adapters,
    MaybePath,
    Scaled,
    ScaledOrAuto,
    any_case,
    path_unless,
    split_words,
)

KvCacheDtype = Literal["auto", "float32", "float16", "int8", "fp8_e4m3", "fp8_e5m2"]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]

#: All that an embedding model reads. A decoder reads every setting but `pooler_config`.
EMBEDDER_SETTINGS = (
    "threads",
    "max_model_len",
    "max_num_batched_tokens",
    "max_queue_depth",
    "stall_timeout",
    "packed_cache_size",
    "disable_access_log",
    "otlp_traces_endpoint",
    "pooler_config",
)
#: All that a speech model reads.
_SPEECH_SETTINGS = (
    *("batch_invariant", "threads", "cpus", "tensor_parallel_size", "packed_cache_size"),
    *("kv_cache_dtype", "kv_cache_memory_bytes", "block_size", "enable_prefix_caching"),
    *("max_num_seqs", "max_num_batched_tokens", "max_queue_depth", "scheduling_policy", "seed"),
    *("enable_sleep_mode", "stall_timeout", "disable_access_log", "otlp_traces_endpoint"),
)

_KV_DTYPE_SPELLINGS = any_case(
    f32="float32",  # These two are onnx-genai's, and the rest vLLM's.
    fp8_e4m3fn="fp8_e4m3",
    fp8="fp8_e4m3",
    fp8_per_token_head="fp8_e4m3",
    int8_per_token_head="int8",
)


_MediaCount = Annotated[int, Field(ge=0, le=MAX_IMAGES)]


def _usual_spec_method(name: object) -> object:
    """vLLM also has a name for each family's head."""
    return "mtp" if isinstance(name, str) and name.endswith("_mtp") else name


class _MediaLimit(BaseModel):
    image: _MediaCount
    video: Literal[0] | None = None
    audio: Literal[0] | None = None


def _media_limit(limit: Any) -> Any:
    """vLLM's limit is for each kind of media: `{"image": 4, "video": 0}`."""
    match limit:
        case str(text) if text.lstrip().startswith("{"):
            return _media_limit(json.loads(text))
        case {"image": count, **others} if not any(others.values()):
            return _MediaLimit.model_validate(limit) if others else _media_limit(count)
        case dict():
            raise ValueError("one limit counts all kinds of media together: write N")
        case _MediaLimit():
            return limit
        case count:  # Checked here, since an error from a union would name its member.
            return TypeAdapter(_MediaCount).validate_python(count)


def _cpu_text(cpus: Any) -> Any:
    """A config file may give a number, or a list."""
    return ",".join(map(str, cpus if isinstance(cpus, list) else [cpus]))


def _checked_cpus(text: str) -> str:
    parse_cpus(text)
    return text


CpuList = Annotated[
    str, Field(min_length=1), BeforeValidator(_cpu_text), AfterValidator(_checked_cpus)
]


class DecoderSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    runner: Annotated[
        Literal["auto", "paged", "stock", "bls", "pooling"], any_case(generate="auto")
    ] = Field(
        "auto", description="How the model is run. pooling is for those that do not generate."
    )
    batch_invariant: bool = Field(
        True,
        description="Give a request the same answer under any load. Off, the stock and BLS "
        "runners batch sequences, which is faster.",
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Unset: one for each physical core, up to the cgroup quota.",
    )
    cpus: CpuList | None = Field(
        None, description="Keep the decoder on these CPUs, such as 0-3,8. Ranks divide them."
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="Divide the weights among this many pinned groups of threads: one for each "
        "NUMA node.",
    )
    enable_expert_parallel: bool = Field(
        False, description="Give each of those groups whole experts, not a part of every expert."
    )
    kv_cache_dtype: Annotated[KvCacheDtype, _KV_DTYPE_SPELLINGS] = Field(
        "auto", description="auto is float16 on the paged runner, else the graph's own."
    )
    kv_cache_memory_bytes: Annotated[ByteSize | None, Scaled] = Field(
        None,
        gt=0,
        description="The KV pool's size, such as 4GiB. Unset: from what the weights leave.",
    )
    block_size: int = Field(16, ge=16, le=256, multiple_of=16, description="Tokens in a KV block.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of a prompt's prefix.")
    kv_offloading_size: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description="GiB of disk for KV that leaves the pool, so that it outlives a restart. It "
        "holds what users wrote. Unset: none.",
    )
    kv_offloading_dir: Annotated[str | None, path_unless()] = Field(
        None, min_length=1, description="Where that KV is kept. Unset: in the cache folder."
    )
    packed_cache_size: float = Field(
        200,
        ge=0,
        allow_inf_nan=False,
        description="GiB of the cache folder for weights that are packed for the kernels, which "
        "later starts and all ranks map. 0: pack them into private memory at each start.",
    )
    enable_sleep_mode: bool = Field(False, description="Serve /sleep, /wake_up and /is_sleeping.")
    mamba_cache_mode: Literal["align", "all", "none"] = Field(
        "align",
        description="Which snapshots of a hybrid model's state are cached. align: those that a "
        "next turn needs. all: also one every --mamba-block-size tokens. none: no prefix cache.",
    )
    mamba_block_size: int = Field(
        64, ge=1, description="Tokens between snapshots of the state, rounded up to whole blocks."
    )
    max_model_len: Annotated[int | None, ScaledOrAuto] = Field(
        None, ge=2, description="Prompt plus reply. Unset: the model's, or what the pool holds."
    )
    max_num_seqs: int = Field(64, ge=1, le=4096, description="Sequences in one step.")
    max_num_batched_tokens: Annotated[int | None, Scaled] = Field(
        None,
        ge=1,
        description="Tokens in one step. Unset: large for a lone prompt, and small while other "
        "replies stream, so that they keep their pace.",
    )
    max_output_tokens: int | None = Field(
        None, ge=1, description="The longest reply. Unset: what the context has room for."
    )
    max_queue_depth: int = Field(4096, ge=1, description="Running plus waiting requests.")
    max_sessions: int = Field(256, ge=1, description="The least recently used one is dropped.")
    max_logprobs: int = Field(
        20, ge=-1, le=1000, description="Most alternatives for a token; -1 is all."
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs",
        description="What a reply's `logprobs` hold: the model's own values, or those that "
        "penalties, grammars and sampling options have processed.",
    )
    enable_return_routed_experts: bool = Field(
        False, description="Give each choice of a mixture's reply its `routed_experts`."
    )
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        "fcfs", description="Serve in order of arrival, or by each request's `priority`."
    )
    stream_interval: int | None = Field(
        None,
        ge=1,
        description="Tokens gathered into one streamed delta. Unset: one, but a fast reply's "
        "deltas leave together, every 40 ms.",
    )
    seed: int | None = Field(
        None, ge=0, description="Fixes the seeds given to requests that bring none."
    )
    generation_config: Annotated[str, path_unless("auto", "vllm")] = Field(
        "auto",
        description="Sampling defaults: auto (the model's), vllm (neutral), or a folder that "
        "holds a generation_config.json.",
    )
    override_generation_config: Annotated[dict[str, Any], JsonText] = Field(
        {}, description="Sampling defaults and `max_tokens` as JSON, laid over those."
    )
    chat_template: Annotated[str | None, MaybePath] = Field(
        None, description="A Jinja template, or a file with one."
    )
    default_system_prompt: str | None = Field(
        None, description="For chats with no system message or tools. Empty: the template's own."
    )
    default_chat_template_kwargs: Annotated[dict[str, Any], JsonText] = Field(
        {}, description="Template variables as JSON; a request's own win."
    )
    tool_call_parser: str = Field(
        "auto", description="The model's tool call format. auto reads it from the template."
    )
    reasoning_parser: str = Field(
        "auto", description="The model's think block format. auto reads it from the template."
    )
    task_prompts: Annotated[dict[str, str], JsonText] = Field(
        {}, description="System prompts by `task_id`, as JSON. Their KV is built at load."
    )
    lora_modules: Annotated[dict[str, str], JsonText, Adapters] = Field(
        {}, description="PEFT LoRA adapters, each as NAME=FOLDER."
    )
    limit_mm_per_prompt: Annotated[int | _MediaLimit, BeforeValidator(_media_limit)] = Field(
        32,
        description='Media in a prompt, as N or {"image": N}. '
        'Add "video": 0 or "audio": 0 to refuse those.',
    )
    mm_processor_kwargs: Annotated[SizeOptions, JsonText] | None = Field(
        None, description="Size options for images, as JSON; a request's own win."
    )
    mm_processor_cache_gb: float = Field(
        0.25, ge=0, allow_inf_nan=False, description="GiB of encoded images to keep; 0 keeps none."
    )
    spec_method: Annotated[
        Literal["auto", "ngram", "draft_model", "mtp", "eagle3", "none"],
        BeforeValidator(_usual_spec_method),
    ] = Field(
        "auto",
        description="Where drafts come from. auto is ngram, and --spec-model or else the model's "
        "own draft head. vLLM's other names for mtp, such as qwen3_next_mtp, work too.",
    )
    spec_model: Annotated[str | None, MaybePath] = Field(
        None,
        description="To draft with: a small model with the same tokenizer, an EAGLE-3 head "
        "or a Gemma 4 assistant.",
    )
    spec_tokens: int | None = Field(
        None,
        ge=1,
        le=64,
        description="Draft this many tokens, whatever they cost. Unset: as many as are "
        "measured to save time, up to 16.",
    )
    prefill_peers: Annotated[list[Address], BeforeValidator(split_words)] = Field(
        [], description="Tritons with the same model, as gRPC HOST:PORT, that compute long prompts."
    )
    prefill_min_tokens: int = Field(
        256, ge=1, description="A prompt with fewer uncached tokens is not sent to a peer."
    )
    prefill_timeout: float = Field(
        60, gt=0, le=3600, description="Seconds after which a peer's prompt is finished locally."
    )
    stall_timeout: float = Field(
        120, gt=0, description="Seconds in one step after which the engine counts as stuck."
    )
    disable_access_log: bool = Field(False, description="Log no line for each request.")
    otlp_traces_endpoint: str | None = Field(
        None,
        description="Send OpenTelemetry traces here: grpc://HOST:PORT, or a URL ending in "
        "/v1/traces for HTTP. Needs the otel extra.",
    )
    pooler_config: Annotated[PoolerConfig, JsonText] | None = Field(
        None,
        description="For an embedding model, JSON with any of `pooling_type`, `normalize` and "
        "`dimensions`. Unset: as its files say.",
    )

    @property
    def caches_prefixes(self) -> bool:
        return self.enable_prefix_caching and self.mamba_cache_mode != "none"

    @property
    def max_images(self) -> int:
        """A video or a recording counts as one."""
        limit = self.limit_mm_per_prompt
        return limit if isinstance(limit, int) else limit.image

    @property
    def refused_media(self) -> set[str]:
        limit = self.limit_mm_per_prompt
        return set() if isinstance(limit, int) else {kind for kind, most in limit if most == 0}

    def unread_by(self, task: Task) -> list[str]:
        """The settings that ask for something, and mean nothing to a model with this task."""
        changed = self.model_dump(exclude_defaults=True)
        of_pooling = ["pooler_config", *["runner"] * (self.runner == "pooling")]
        if task is Task.TRANSCRIBE:
            return [name for name in changed if name not in _SPEECH_SETTINGS]
        if task.generates:
            return [name for name in changed if name in of_pooling]
        return [name for name in changed if name not in (*EMBEDDER_SETTINGS, *of_pooling)]

    def check_read_by(self, task: Task, model_id: str) -> None:
        for name in self.unread_by(task):
            flag = f"--{name.replace('_', '-')}" + f" {self.runner}" * (name == "runner")
            cure = "Leave it out, or add --convert" if task is Task.GENERATE else "Leave it out"
            raise SetupError(f"{flag} means nothing for {model_id}, which is {task.noun}. {cure}.")

    def check_against(self, manifest: Manifest) -> None:
        longest = manifest.long_context_length or manifest.context_length
        if (self.max_model_len or 0) > longest:
            raise SetupError(
                f"--max-model-len is {self.max_model_len:,}, but {manifest.model_id} has a "
                f"context of only {longest:,} tokens."
            )
        if self.task_prompts and not self.caches_prefixes:
            raise SetupError("--task-prompts live in the prefix cache. Leave prefix caching on.")
        if self.kv_offloading_size and not self.caches_prefixes:
            raise SetupError(
                "--kv-offloading-size extends the prefix cache. Leave prefix caching on."
            )
        if self.kv_offloading_dir and not self.kv_offloading_size:
            raise SetupError(
                "--kv-offloading-dir needs --kv-offloading-size, such as 10 for 10 GiB."
            )
        if self.spec_method in ("draft_model", "eagle3") and not self.spec_model:
            raise SetupError(f"--spec-method {self.spec_method} needs a --spec-model.")
        if self.spec_model and self.spec_method in ("ngram", "none"):
            raise SetupError(f"--spec-model has no use with --spec-method {self.spec_method}.")

    @property
    def may_use_head(self) -> bool:
        return self.spec_method in ("auto", "mtp", "eagle3")

    def without(self, names: Iterable[str]) -> Self:
        kept = self.model_fields_set.difference(names)
        return self.model_validate({name: getattr(self, name) for name in kept})

    def as_parameters(self) -> dict[str, str]:
        """The settings that were given, as `model_validate` reads them back."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in given.items()
        }
