"""Options under the names and in the shapes of llama-server, Ollama and vLLM's `SamplingParams`.

Their clients often send every field that they know. So a field for something that we lack is
accepted at the value that asks for nothing, and refused by name at any other.
"""

from collections.abc import Mapping
from typing import Any, Literal

from despina.aliases import agreed_value, names_by_field
from despina.errors import invalid
from despina.protocol.options import GUIDED_FIELDS, GenerationOptions

_NO_SUCH_SAMPLER = "this server has no such sampler"

#: For each field, the values that ask for nothing, and what to say of the others.
_ONLY_NEUTRAL: dict[str, tuple[tuple[object, ...], str]] = {
    "mirostat": ((0,), _NO_SUCH_SAMPLER),
    "mirostat_mode": ((0,), _NO_SUCH_SAMPLER),
    "typical_p": ((1,), _NO_SUCH_SAMPLER),
    "tfs_z": ((1,), _NO_SUCH_SAMPLER),
    "top_a": ((0,), _NO_SUCH_SAMPLER),
    "top_n_sigma": ((-1, 0), _NO_SUCH_SAMPLER),
    "xtc_probability": ((0,), _NO_SUCH_SAMPLER),
    "dynatemp_range": ((0,), _NO_SUCH_SAMPLER),
    "adaptive_target": ((-1,), _NO_SUCH_SAMPLER),
    "min_keep": ((0, 1), "a sampler keeps at least one token"),
    "penalize_newline": ((True,), "penalties apply to every token"),
    "grammar_lazy": ((False,), "a grammar holds from the reply's start"),
    "n_indent": ((0,), "use stop"),
    "n_probs": ((0,), "use logprobs"),
    "post_sampling_probs": ((False,), "logprobs are the model's raw ones"),
    "t_max_predict_ms": ((-1, 0), "use max_tokens or timeout_ms"),
    "reasoning_format": (("auto", "deepseek", "parsed"), "thinking is returned apart"),
    "lora": ((), "use lora_name"),
    "detokenize": ((True,), "a reply always has its text"),
    "extra_args": (({},), "this server has no such extension"),
    "logits_processors": ((), "this server has no such extension"),
    "repetition_detection": ((), "this server has no such extension"),
    "logprob_token_ids": ((), "use logprobs"),
}

#: These tune one of the above, or how another server runs, and change no reply of ours.
_WITHOUT_EFFECT = frozenset(
    {
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
        *("grammar_triggers", "id_slot", "n_keep", "n_discard", "n_cache_reuse"),
        *("spaces_between_special_tokens", "output_text_buffer_length", "flat_logprobs"),
        "skip_clone",
    }
)

#: What an option is called in one API, and so by clients that take that name to the others.
_BORROWED_NAMES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "thinking_budget": "thinking_token_budget",
}

#: llama-server's samplers in their usual order, each with the options that turn it off.
_SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
    "infill": {"end_when_unsure": False},
}
#: `_ONLY_NEUTRAL` keeps these off, so they may stand anywhere.
_IDLE_SAMPLERS = ("top_n_sigma", "typ_p", "typical_p", "tfs_z", "xtc", "adaptive_p")

#: Every name that `in_our_terms` reads.
DIALECT_NAMES = _WITHOUT_EFFECT.union(
    _ONLY_NEUTRAL,
    _BORROWED_NAMES,
    ("json_schema", "grammar", "format", "samplers", "skip_reading_prefix_cache"),
    ("think", "thinking", "enable_thinking", "reasoning", "reasoning_effort"),
)

# Fields that several of OpenAI's APIs share.
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["auto", "none", "required"]
Verbosity = Literal["low", "medium", "high"]


def in_our_terms(given: Mapping[str, Any]) -> dict[str, Any]:
    """Any field that is not another server's is passed on as it is."""
    fields = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    for name, (neutral, reason) in _ONLY_NEUTRAL.items():
        if fields.pop(name, None) not in (None, "", [], *neutral):
            raise invalid(f"'{name}' is not supported here: {reason}.", name)
    _read_constraint(fields)
    _read_thinking(fields)
    _read_samplers(fields)
    for name, option in _BORROWED_NAMES.items():
        offer(fields, option, fields.pop(name, None))
    if fields.pop("skip_reading_prefix_cache", None):
        fields["cache_prompt"] = False
    if isinstance(bias := fields.get("logit_bias"), list | dict):
        fields["logit_bias"] = _as_bias(bias)
    return fields


def with_nested_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama puts its sampling options in `options`."""
    nested = fields.get("options")
    merged = dict(fields)
    for name, value in nested.items() if isinstance(nested, dict) else ():
        if value is not None:
            merged[name] = agreed_value({name: fields.get(name), f"options.{name}": value})
    return merged


def names_of_option(name: str) -> tuple[str, ...]:
    return names_by_field(GenerationOptions).get(name, (name,))


def offer(options: dict[str, Any], name: str, value: Any) -> None:
    """Sets an option, unless the request gave it under any of its names."""
    if value is not None and all(options.get(each) is None for each in names_of_option(name)):
        options[name] = value


def offer_to_template(options: dict[str, Any], **variables: Any) -> None:
    """Adds template variables, under any that the request gave by name."""
    given = options.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise invalid("'chat_template_kwargs' must be an object.", "chat_template_kwargs")
    options["chat_template_kwargs"] = variables | given


def set_effort(options: dict[str, Any], effort: str | None) -> None:
    if effort is not None:
        offer_to_template(options, reasoning_effort=effort, enable_thinking=effort != "none")


def constrain(options: dict[str, Any], constraint: dict[str, Any], field: str) -> None:
    """Clients that suit several servers send one constraint under each server's name for it."""
    rivals = [options.pop(name, None) for name in names_of_option("structured_outputs")]
    for name in GUIDED_FIELDS:
        if (value := options.pop(name, None)) not in (None, []):
            rivals.append({name.removeprefix("guided_"): value})
    for rival in filter(None, rivals):
        if _implies(rival, constraint):
            constraint = rival
        elif not _implies(constraint, rival):
            raise invalid(f"'{field}' cannot go with another constraint. Give only one.", field)
    options["structured_outputs"] = constraint


def _implies(first: Any, second: Any) -> bool:
    match first, second:
        case {"json": {"type": "object"}}, {"json_object": True}:
            return True
    return bool(first == second)


def _read_constraint(fields: dict[str, Any]) -> None:
    for name, member in (("json_schema", "json"), ("grammar", "grammar"), ("format", "json")):
        if (value := fields.pop(name, None)) in (None, ""):
            continue
        if name == "format" and value == "json":
            constrain(fields, {"json_object": True}, name)
        elif name == "format" and not str(value).lstrip().startswith("{"):
            raise invalid("'format' must be \"json\" or a JSON schema.", name)
        else:
            constrain(fields, {member: value}, name)


def _read_thinking(fields: dict[str, Any]) -> None:
    """Each provider has its own field for thinking. Of two that disagree, the first here wins."""
    for name in ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort"):
        wishes = [given := fields.pop(name, None)]
        if isinstance(given, dict):  # Anthropic's, or OpenRouter's.
            is_enabled = given["type"] != "disabled" if "type" in given else given.get("enabled")
            wishes = [is_enabled, given.get("effort")]
            budget = given.get("budget_tokens", given.get("max_tokens"))
            offer(fields, "thinking_token_budget", budget)
        for wish in wishes:
            if wish in (True, "true", "on", "enabled"):
                offer_to_template(fields, enable_thinking=True)
            elif wish in (False, "false", "off", "disabled"):
                offer_to_template(fields, enable_thinking=False)
            elif wish and isinstance(wish, str):
                set_effort(fields, wish)
            elif wish not in (None, ""):
                raise invalid(f"'{name}' must be true, false or an effort such as \"high\".", name)


def _read_samplers(fields: dict[str, Any]) -> None:
    """Only the samplers that are listed apply."""
    if not (given := fields.pop("samplers", None)):
        return
    names = given if isinstance(given, list) else str(given).split(";")
    listed = [name for name in names if name not in _IDLE_SAMPLERS]
    if listed != [name for name in _SAMPLERS if name in listed]:
        message = f"'samplers' must be some of {', '.join(_SAMPLERS)}, in that order."
        raise invalid(message, "samplers")
    fields["end_when_unsure"] = True
    for sampler in _SAMPLERS.keys() - listed:
        for option, neutral in _SAMPLERS[sampler].items():
            fields |= dict.fromkeys(names_of_option(option), neutral)


def _as_bias(given: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    """llama-server also takes pairs, and false for a ban."""
    try:
        return {token: -100 if bias is False else bias for token, bias in dict(given).items()}
    except (TypeError, ValueError):
        message = "'logit_bias' must be an object, or a list of [token id, bias] pairs."
        raise invalid(message, "logit_bias") from None


def set_verbosity(options: dict[str, Any], verbosity: Verbosity) -> None:
    if verbosity != "medium":
        offer_to_template(options, verbosity=verbosity)
