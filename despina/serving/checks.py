"""Refuses options that this model cannot honour, or that cannot work together."""

from typing import Any

from despina.errors import ErrorCode, RequestError, check_token_ids, invalid, quoted
from despina.protocol.limits import MAX_BEAMS, MAX_HELD_SCORES, MAX_SCORED_CHOICES, MAX_TENSOR_BYTES
from despina.protocol.options import UNLIMITED, GenerationOptions
from despina.serving.model import Model

# Beams are ranked, not drawn, and nothing may follow a single line of text.
_NOT_WITH_BEAMS = (
    "top_p",
    "min_p",
    "top_p_decay",
    "top_p_min",
    "top_p_reset_ids",
    "structured_outputs",
    "tools",
    "stop",
    "stop_words_list",
    "thinking_token_budget",
    "prediction",
    "sp_advice_prompt_token_ids",
    "sp_input_lookup",
    "return_logits",
    "return_hidden_states",
    "return_all_probs",
    "return_choice_probs",
    "routed_experts_prompt_start",
)
_DRAFT_OPTIONS = ("prediction", "sp_advice_prompt_token_ids", "sp_input_lookup", "sp_edit")

_CONFLICTS = (
    ("prediction", "sp_advice_prompt_token_ids"),
    ("ignore_eos", "structured_outputs"),
    ("min_tokens", "structured_outputs"),
    ("return_choice_probs", "tools"),
    ("return_choice_probs", "continue_final_message"),
    *(("force_disable_sp_run", name) for name in _DRAFT_OPTIONS),
)
_TOKEN_LISTS = (
    "logit_bias",
    "allowed_token_ids",
    "stop_token_ids",
    "top_p_reset_ids",
    "end_think_token_ids",
    "sp_advice_prompt_token_ids",
    "select_tokens_id",
)
_NEUTRAL = GenerationOptions()


def beam_width(options: GenerationOptions) -> int:
    """0 if the request is not a beam search."""
    if options.num_beams > 1:
        return options.num_beams
    return options.n if options.use_beam_search else 0


def first_routed(options: GenerationOptions, model: Model) -> int | None:
    """The first position whose experts are reported, if any are."""
    is_reported = model.runner.info.route_bytes and not beam_width(options)
    return options.routed_experts_prompt_start if is_reported else None


def scored_choices(options: GenerationOptions) -> list[str]:
    """For a request with `return_choice_probs`."""
    choices = options.structured_outputs and options.structured_outputs.choice
    if not choices or len(choices) > MAX_SCORED_CHOICES or options.max_tokens == 0:
        raise invalid(
            f"return_choice_probs needs structured_outputs.choice with 1 to {MAX_SCORED_CHOICES:,} "
            "strings, and a max_tokens above 0.",
            "return_choice_probs",
        )
    return choices


def check_options(options: GenerationOptions, model: Model) -> None:
    """Takes the options as the caller gave them, before the model's defaults are added."""
    for first, second in _CONFLICTS:
        if _is_used(options, first) and _is_used(options, second):
            raise _conflict(first, second)
    # A grammar that requires a call also requires the end of the reply.
    for name in ("ignore_eos", "min_tokens"):
        if options.tool_choice not in ("auto", "none") and _is_used(options, name):
            raise _conflict(name, "tool_choice")
    if options.select_tokens_id and not options.return_logits:
        raise invalid("select_tokens_id slices the logits: set return_logits.", "select_tokens_id")
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise invalid("min_tokens is greater than max_tokens.", "min_tokens")
    if beam_width(options):
        _check_beams(options)
    elif _is_used(options, "length_penalty"):
        raise invalid("length_penalty ranks beams: set num_beams above 1.", "length_penalty")
    _check_against_model(options, model)


def check_room(options: GenerationOptions, model: Model, prompt_len: int, max_tokens: int) -> None:
    """What can only be judged once the lengths are known."""
    if options.calculate_loss and prompt_len < 2:
        raise invalid("calculate_loss needs a prompt of two tokens or more.", "calculate_loss")
    vocab_size = model.description.vocab_size
    width = (
        options.return_logits * (len(options.select_tokens_id) or vocab_size)
        + options.return_all_probs * vocab_size
        + options.return_hidden_states * (model.runner.info.hidden_size or 0)
    )
    if (num_bytes := 4 * width * options.n * max_tokens) > MAX_TENSOR_BYTES:
        raise invalid(
            f"The returned tensors could take {num_bytes:,} bytes, and the limit is "
            f"{MAX_TENSOR_BYTES:,}. Lower max_tokens or n, or use select_tokens_id.",
            "max_tokens",
        )
    if (first := first_routed(options, model)) is not None:
        num_bytes = model.runner.info.route_bytes * options.n * (prompt_len - first + max_tokens)
        if first > prompt_len:
            raise invalid(
                f"routed_experts_prompt_start is past the prompt's {prompt_len:,} tokens.",
                "routed_experts_prompt_start",
            )
        if num_bytes > MAX_TENSOR_BYTES:
            raise invalid(
                f"routed_experts could take {num_bytes:,} bytes, and the limit is "
                f"{MAX_TENSOR_BYTES:,}. Lower max_tokens or n, or raise "
                "routed_experts_prompt_start.",
                "max_tokens",
            )
    for name, count in (("logprobs", options.n * max_tokens), ("prompt_logprobs", prompt_len)):
        if getattr(options, name) == UNLIMITED and count * vocab_size > MAX_HELD_SCORES:
            raise invalid(
                f"{name} for the whole vocabulary can be had for at most "
                f"{MAX_HELD_SCORES // vocab_size:,} tokens, and this request has up to {count:,}.",
                name,
            )
    # Beams wait for each other, so all of them must fit at once, even if they share nothing.
    kv_cache, length = model.engine.kv_cache, prompt_len + max_tokens
    if not kv_cache.fits(length, beam_width(options)):
        raise invalid(
            f"{beam_width(options)} beams of {length:,} tokens do not fit in a KV pool of "
            f"{kv_cache.max_tokens():,}. Lower num_beams or max_tokens.",
            "num_beams",
        )


def _check_beams(options: GenerationOptions) -> None:
    name = "num_beams" if options.num_beams > 1 else "use_beam_search"
    for other in _NOT_WITH_BEAMS:
        if _is_used(options, other):
            raise _conflict(name, other)
    if options.top_k > 0:
        raise _conflict(name, "top_k")
    if options.temperature not in (0, 1):
        raise _conflict(name, "temperature")
    if not options.n <= beam_width(options) <= MAX_BEAMS:
        raise invalid(f"n may not exceed num_beams, which is at most {MAX_BEAMS}.", "n")


def _check_against_model(options: GenerationOptions, model: Model) -> None:
    description = model.description
    for name in _TOKEN_LISTS:
        check_token_ids(getattr(options, name) or [], name, description.vocab_size)
    for phrase in options.stop_words_list:
        check_token_ids(phrase, "stop_words_list", description.vocab_size)
    for name in ("logprobs", "prompt_logprobs"):
        if (asked := _num_alternatives(options, name, model)) > description.max_logprobs:
            raise invalid(
                f"{name} asks for {asked:,} alternatives, but this server gives "
                f"at most {description.max_logprobs}. Ask for fewer, or raise --max-logprobs.",
                name,
            )
    _check_logprobs_mode(options, model.settings.logprobs_mode)
    if options.return_hidden_states and not description.has_hidden_states:
        raise invalid(
            f"return_hidden_states cannot be used with {description.model_id}, whose graph "
            "gives no hidden states.",
            "return_hidden_states",
        )
    if options.routed_experts_prompt_start and not model.runner.info.route_bytes:
        raise invalid(
            "routed_experts_prompt_start needs a server with --enable-return-routed-experts.",
            "routed_experts_prompt_start",
        )
    if options.mm_processor_kwargs and model.media is None:
        raise invalid(
            f"mm_processor_kwargs cannot be used with {description.model_id}, which reads "
            "only text.",
            "mm_processor_kwargs",
        )
    if options.lora_name not in (None, *description.adapters):
        message = _unknown("adapter", options.lora_name, description.adapters, "--lora-modules")
        raise RequestError(ErrorCode.MODEL_NOT_FOUND, message, "lora_name")
    if options.task_id not in (None, *description.task_ids):
        message = _unknown("task", options.task_id, description.task_ids, "--task-prompts")
        raise invalid(message, "task_id")


def _check_logprobs_mode(options: GenerationOptions, mode: str) -> None:
    for name in ("return_softmax_probs", "return_cum_log_probs"):
        if getattr(options, name) and mode.endswith("logits"):
            raise invalid(
                f"{name} needs logprobs, but this server's --logprobs-mode is {mode}.", name
            )


def _num_alternatives(options: GenerationOptions, name: str, model: Model) -> int:
    asked: int = getattr(options, name) or 0
    return model.description.vocab_size if asked == UNLIMITED else asked


def _is_used(options: GenerationOptions, name: str) -> bool:
    value: Any = getattr(options, name)
    return value is not False and bool(value != getattr(_NEUTRAL, name))


def _conflict(first: str, second: str) -> RequestError:
    return invalid(f"{first} cannot be used together with {second}. Drop one of them.", second)


def _unknown(kind: str, name: str | None, known: list[str], flag: str) -> str:
    choices = f"It has {', '.join(known)}." if known else f"They are configured with {flag}."
    return f"This server has no {kind} named {quoted(name or '')}. {choices}"
