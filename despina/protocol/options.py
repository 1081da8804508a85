"""Every generation option, declared once for the gateway, the decoder and the docs."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from despina.aliases import names_by_field
from despina.errors import RequestError
from despina.protocol import limits
from despina.protocol.json_input import parse_json
from despina.protocol.messages import Input, Name, SizeOptions, Tool, ToolChoice


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_stop_list(value: Any) -> Any:
    return [stop for stop in _as_list(value) if stop != ""]


def _parse_json_text(value: Any) -> Any:
    try:
        return parse_json(value, "the text") if isinstance(value, str) else value
    except RequestError as error:
        raise ValueError(error.message) from None


def _without_wrapper(schema: Any) -> Any:
    """OpenAI's `{"name": ..., "schema": ...}` would itself be a schema that allows anything."""
    match schema:
        case {"schema": dict(inner)} if "type" not in schema and "properties" not in schema:
            return inner
    return schema


def _bounded(max_length: int, min_length: int = 0) -> Any:
    # Without fail_fast, a million bad items would make a million errors.
    return Field(min_length=min_length, max_length=max_length, fail_fast=True)


# Triton's request parameters are scalars, so an object may arrive as JSON text.
JsonText = BeforeValidator(_parse_json_text)
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], _bounded(limits.MAX_TOKEN_LIST)]
TokenPhrase = Annotated[list[TokenId], _bounded(limits.MAX_STOP_LENGTH, min_length=1)]
Phrase = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
Stops = Annotated[
    list[Phrase],
    _bounded(limits.MAX_STOPS),
    BeforeValidator(_as_stop_list, json_schema_input_type=str | list[str]),
]
Count = Annotated[int, Field(ge=0, lt=2**63)]
#: For an API's own field, whose negative values `_SENTINELS` explains.
CountOrSentinel = Annotated[int, Field(ge=-2, lt=2**63)]

#: More than any context or vocabulary has.
UNLIMITED = 2**31 - 1

#: What values out of range mean in vLLM, llama-server and Ollama. None is the same as unset.
_SENTINELS: dict[str, dict[int, int | None]] = {
    "max_tokens": {-1: UNLIMITED, -2: UNLIMITED},
    "seed": {-1: None},
    "thinking_token_budget": {-1: None},
    "logprobs": {-1: UNLIMITED},
    "prompt_logprobs": {-1: UNLIMITED},
    "dry_base": {0: None},
}

#: The other fields of vLLM's class, with the values that ask for what we do anyway.
_CONSTRAINT_TUNING: dict[str, tuple[object, ...]] = {
    "disable_any_whitespace": (False,),
    "disable_additional_properties": (False,),
    "whitespace_pattern": (),
    "structural_tag": (),
}
_CONSTRAINT_BACKEND_FIELDS = (
    *("backend", "backend_was_auto", "_backend", "_backend_was_auto", "disable_fallback"),
)


def _option(default: Any, description: str, *names: str, **bounds: Any) -> Any:
    """A field; `names` lists its own name and then its aliases, if it has any."""
    aliases = AliasChoices(*names) if names else None
    return Field(default, description=description, validation_alias=aliases, **bounds)


class StructuredOutputs(Input):
    """One constraint on the reply's text."""

    model_config = ConfigDict(extra="forbid")

    json_schema: Annotated[dict[str, Any], AfterValidator(_without_wrapper), JsonText] | None = (
        _option(None, "A JSON schema.", "json", "json_schema")
    )
    json_object: Literal[True] | None = _option(None, "Any JSON object.")
    regex: str | None = _option(None, "A regular expression.")
    choice: Annotated[list[str], _bounded(limits.MAX_TOKEN_LIST)] | None = _option(
        None, "One of these strings."
    )
    grammar: str | None = _option(None, "A Lark or GBNF grammar.")

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name, neutral in _CONSTRAINT_TUNING.items():
            if fields.get(name) not in (None, *neutral):
                raise ValueError(f"{name} is not supported: say what you want in a grammar")
        dropped = {*_CONSTRAINT_TUNING, *_CONSTRAINT_BACKEND_FIELDS}
        dropped |= {"json_object"} if fields.get("json_object") is False else set()
        return {name: value for name, value in fields.items() if name not in dropped}

    @model_validator(mode="after")
    def _has_one_constraint(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class GenerationOptions(Input):
    """What a request may ask for, under vLLM's names where vLLM has one."""

    model_config = ConfigDict(extra="forbid")

    # Length and choices
    max_tokens: Count | None = _option(
        None,
        "Most tokens to generate; clamped to what fits, and -1 is no limit. Unset: 16 for a raw "
        "prompt, and no limit for a chat.",
        "max_tokens",
        "max_new_tokens",
        "n_predict",
        "num_predict",
    )
    min_tokens: Count = _option(
        0, "No stop applies before this many tokens.", "min_tokens", "min_new_tokens"
    )
    n: int = _option(
        1, "Number of choices.", "n", "num_return_sequences", "n_cmpl", ge=1, le=limits.MAX_CHOICES
    )
    num_beams: int = _option(
        1,
        "Above 1, beam search of this width.",
        "num_beams",
        "beam_width",
        ge=1,
        le=limits.MAX_BEAMS,
    )
    use_beam_search: bool = _option(False, "Beam search whose width is `n`.")
    length_penalty: float = _option(
        1.0, "A beam's score is its logprob over its length to this power.", ge=-10, le=10
    )

    # Sampling
    do_sample: bool | None = _option(
        None, "False is greedy at any temperature. True samples a model that is greedy by default."
    )
    temperature: float = _option(1.0, "0 is greedy.", ge=0, le=100)
    top_k: int = _option(0, "Keep the k likeliest tokens; 0 or -1 keeps all.", ge=-1, lt=2**63)
    top_p: float = _option(1.0, "Keep the likeliest tokens that sum to p.", ge=0, le=1)
    min_p: float = _option(0.0, "Drop tokens under this share of the likeliest.", ge=0, le=1)
    top_p_decay: float = _option(1.0, "Multiplies `top_p` after each token.", gt=0, le=1)
    top_p_min: float = _option(0.0, "The decay of `top_p` stops here.", ge=0, le=1)
    top_p_reset_ids: Annotated[TokenIds, BeforeValidator(_as_list)] = _option(
        [], "Tokens that restore the first `top_p`."
    )
    seed: int | None = _option(
        None, "Fixes the random draws; -1 does not.", "seed", "random_seed", ge=-(2**63), lt=2**64
    )

    # Shaping the logits
    repetition_penalty: float = _option(
        1.0,
        "Scales down tokens of the prompt and the reply.",
        "repetition_penalty",
        "repeat_penalty",
        ge=0.01,
        le=100,
    )
    repeat_last_n: int = _option(
        -1,
        "The three penalties see only this many of the latest tokens; -1 is all.",
        ge=-1,
        lt=2**63,
    )
    repeat_free_tokens: Count = _option(
        0, "`repetition_penalty` starts after this many tokens of the reply."
    )
    frequency_penalty: float = _option(0.0, "Subtracted for each use in the reply.", ge=-2, le=2)
    presence_penalty: float = _option(0.0, "Subtracted if used in the reply.", ge=-2, le=2)
    no_repeat_ngram_size: int = _option(0, "No run of this many tokens occurs twice.", ge=0, le=256)
    dry_multiplier: float = _option(
        0.0, "The DRY penalty on a token that would extend a repeat; 0 is off.", ge=0, le=100
    )
    dry_base: float = _option(
        1.75, "It grows by this factor with each repeated token.", ge=1, le=100
    )
    dry_allowed_length: int = _option(
        2, "A repeat may grow to this many tokens for free.", ge=0, le=256
    )
    dry_penalty_last_n: int = _option(
        64, "How many of the latest tokens DRY searches; -1 is all.", ge=-1, lt=2**63
    )
    dry_sequence_breakers: Annotated[list[Phrase], _bounded(limits.MAX_DRY_BREAKERS), JsonText] = (
        _option(["\n", ":", '"', "*"], "Texts across which no repeat counts.")
    )
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], JsonText] = (
        _option({}, "Added to these tokens' logits.", max_length=limits.MAX_TOKEN_LIST)
    )
    allowed_token_ids: TokenIds = _option([], "Only these tokens may be generated.")
    bad_words: Annotated[list[Phrase], _bounded(limits.MAX_BAD_WORDS)] = _option(
        [], "Words that are never generated."
    )
    structured_outputs: Annotated[StructuredOutputs, JsonText] | None = _option(
        None,
        "One of `json`, `json_object`, `regex`, `choice` and `grammar`.",
        "structured_outputs",
        "guided_decoding",
    )

    # Stopping
    stop: Stops = _option([], "Strings that end the reply.")
    stop_token_ids: TokenIds = _option([], "Tokens that end the reply.")
    stop_words_list: Annotated[list[TokenPhrase], _bounded(limits.MAX_STOPS)] = _option(
        [], "Runs of tokens that end the reply."
    )
    end_loops: bool = _option(False, "Cut a reply that has repeated itself for 512 tokens.")
    end_when_unsure: bool = _option(
        False, "End where no token is likely, or the end is. It suits code completion."
    )
    ignore_eos: bool = _option(False, "Carry on past the model's end-of-text tokens.")
    timeout_ms: Count = _option(0, "A deadline that counts queue time; 0 is none.")

    # The prompt
    add_special_tokens: bool = _option(True, "Let the tokenizer add BOS to a raw text prompt.")
    truncate_prompt_tokens: int | None = _option(
        None,
        "Keep only the prompt's last k tokens. -1 keeps what fits beside `max_tokens`, and at "
        "least half the context.",
        ge=-1,
        lt=2**63,
    )
    task_id: Name | None = _option(None, "A system prompt from `--task-prompts`.")
    lora_name: Name | None = _option(
        None, "An adapter from `--lora-modules`.", "lora_name", "adapter_name"
    )
    cache_salt: Name | None = _option(None, "Only requests with equal salts share cached blocks.")
    cache_prompt: bool = _option(True, "False shares no cached blocks with any other request.")
    priority: int = _option(
        0, "Lower runs first, under `--scheduling-policy priority`.", ge=-(2**63), lt=2**63
    )

    # Chat
    tools: Annotated[list[Tool], _bounded(limits.MAX_TOOLS), JsonText] = _option(
        [], "Functions that the model may call."
    )
    tool_choice: ToolChoice = _option("auto", "`auto`, `none`, `required` or one function.")
    parallel_tool_calls: bool = _option(True, "Allow several calls in one reply.")
    chat_template_kwargs: Annotated[dict[str, Any], JsonText] = _option(
        {}, "Extra variables for the chat template."
    )
    add_generation_prompt: bool = _option(True, "End the prompt with the assistant's header.")
    continue_final_message: bool = _option(False, "Continue the last message instead.")

    # Images
    mm_processor_kwargs: Annotated[SizeOptions, JsonText] | None = _option(
        None, "Size options for the prompt's images.", "mm_processor_kwargs", "mm_preprocess_config"
    )

    # Thinking
    in_think_mode: bool = _option(False, "The reply starts inside a think block.")
    thinking_token_budget: Count | None = _option(
        None,
        "The end of thinking is forced after this many tokens.",
        "thinking_token_budget",
        "max_thinking_tokens",
        "thinking_budget_tokens",
    )
    end_think_token_ids: TokenPhrase | None = _option(
        None, "The tokens that end thinking, where the template does not tell."
    )

    # Drafts, which change the speed and never the answer
    prediction: str | None = _option(None, "Text that the reply is expected to resemble.")
    sp_advice_prompt_token_ids: TokenIds = _option([], "Draft from these reference tokens.")
    sp_edit: bool = _option(False, "Draft from a cursor that follows the reference.")
    sp_input_lookup: bool | None = _option(
        None, "Draft from the request's own tokens. Unset: as the server is configured."
    )
    force_disable_sp_run: bool = _option(False, "No drafts.")
    can_use_pd_separation: bool = _option(True, "Let one of `--prefill-peers` compute the prompt.")

    # What comes back
    include_stop_str_in_output: bool = _option(False, "Keep the stop string or token in the text.")
    skip_special_tokens: bool = _option(True, "Leave special tokens out of the text.")
    return_incremental: bool = _option(True, "Streams carry deltas; false: the whole text so far.")
    return_progress: bool = _option(
        False, "Streams say how much of the prompt is computed (HTTP only)."
    )
    return_token_ids: bool = _option(False, "The prompt's and the reply's token ids.")
    routed_experts_prompt_start: Count = _option(0, "The first position in `routed_experts`.")
    logprobs: Count | None = _option(
        None, "Each token's logprob, with this many alternatives; -1 is all."
    )
    prompt_logprobs: Count | None = _option(None, "The same for the prompt's tokens.")
    calculate_loss: int = _option(
        0, "1: the prompt's perplexity. 2: its loss for each token.", ge=0, le=2
    )
    return_cum_log_probs: bool = _option(False, "The sum of each choice's logprobs.")
    return_softmax_probs: bool = _option(False, "Each chosen token's probability.")
    return_choice_probs: bool = _option(
        False, "The probability of each string of `structured_outputs.choice`."
    )
    return_logits: bool = _option(False, "The logits behind each token (gRPC only).")
    select_tokens_id: TokenIds = _option([], "Slices the returned logits to these tokens.")
    return_hidden_states: bool = _option(
        False, "The last hidden state behind each token (gRPC only)."
    )
    return_all_probs: bool = _option(
        False, "Each token's distribution after top-k and top-p (gRPC only)."
    )
    return_timings: bool = _option(False, "The request's statistics, as `timings` over HTTP.")
    gen_timeline: bool = _option(False, "The request's steps as a trace that Perfetto opens.")
    global_request_id: int | None = _option(
        None, "A caller's number, repeated in the statistics.", ge=-(2**63), lt=2**63
    )

    @model_validator(mode="before")
    @classmethod
    def _gather_guided_fields(cls, fields: Any) -> Any:
        """vLLM's older `guided_json` and its kin are members of `structured_outputs`."""
        if not isinstance(fields, dict) or GUIDED_FIELDS.isdisjoint(fields):
            return fields
        rest = {name: value for name, value in fields.items() if name not in GUIDED_FIELDS}
        guided = {
            name.removeprefix("guided_"): fields[name]
            for name in GUIDED_FIELDS
            if fields.get(name) not in (None, [])
        }
        for rival in names_by_field(cls)["structured_outputs"]:
            if guided and rest.get(rival):
                raise ValueError(f"give either {rival} or a guided_ field, not both")
        return {**rest, "structured_outputs": guided} if guided else rest

    @model_validator(mode="before")
    @classmethod
    def _read_sentinels(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = dict(fields)
        for option, meanings in _SENTINELS.items():
            names = names_by_field(cls).get(option, (option,))
            # Triton's callers may send numbers as strings, and sliders send them as floats.
            given = [name for name in names if fields.get(name) is not None]
            values = {name: str(fields[name]).removesuffix(".0") for name in given}
            for name, value in values.items():
                if value in map(str, meanings):
                    # A real value under another of its names wins.
                    is_alone = set(values.values()) == {value}
                    fields[name] = meanings[int(value)] if is_alone else None
        return fields

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """These options, with a model's own defaults wherever the caller set nothing."""
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})


GUIDED_FIELDS = frozenset({"guided_json", "guided_regex", "guided_choice", "guided_grammar"})

#: Every spelling that `GenerationOptions` accepts. The gateway picks these out of a body.
OPTION_NAMES = GUIDED_FIELDS.union(
    GenerationOptions.model_fields, *names_by_field(GenerationOptions).values()
)
