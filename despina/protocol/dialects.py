"""Options under the names and in the shapes of llama-server, Ollama and vLLM's `SamplingParams`.

Their clients often send every field that they know. So a field for something that we lack is
accepted at the value that asks for nothing, and refused by name at any other.
"""

from collections.abc import Mapping
from typing import Any

from despina.aliases import agreed_value, names_by_field
from despina.errors import invalid
from despina.protocol.options import GUIDED_FIELDS, GenerationOptions

_CONSTRAINT_NAMES = names_by_field(GenerationOptions)["structured_outputs"]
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
    "samplers": ((), "the order of samplers is fixed"),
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
        *("grammar_triggers", "cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse"),
        *("spaces_between_special_tokens", "output_text_buffer_length", "flat_logprobs"),
        *("skip_clone", "skip_reading_prefix_cache"),
    }
)


def in_our_terms(given: Mapping[str, Any]) -> dict[str, Any]:
    """Any field that is not another server's is passed on as it is."""
    fields = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    for name, (neutral, reason) in _ONLY_NEUTRAL.items():
        if fields.pop(name, None) not in (None, "", [], *neutral):
            raise invalid(f"'{name}' is not supported here: {reason}.", name)
    _read_constraint(fields)
    _read_think(fields)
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


def offer_to_template(options: dict[str, Any], **variables: Any) -> None:
    """Adds template variables, under any that the request gave by name."""
    given = options.get("chat_template_kwargs", {})
    if not isinstance(given, dict):
        raise invalid("'chat_template_kwargs' must be an object.", "chat_template_kwargs")
    options["chat_template_kwargs"] = variables | given


def constrain(options: dict[str, Any], constraint: dict[str, Any], field: str) -> None:
    """Clients that suit several servers send one constraint under each server's name for it."""
    rivals = [options.pop(name, None) for name in _CONSTRAINT_NAMES]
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
        elif name == "format" and not isinstance(value, dict):
            raise invalid("'format' must be \"json\" or a JSON schema.", name)
        else:
            constrain(fields, {member: value}, name)


def _read_think(fields: dict[str, Any]) -> None:
    match fields.pop("think", None):
        case bool(thinks):
            offer_to_template(fields, enable_thinking=thinks)
        case str(effort):
            offer_to_template(fields, enable_thinking=True, reasoning_effort=effort)
        case None:
            pass
        case _:
            raise invalid("'think' must be true, false or an effort such as \"high\".", "think")


def _as_bias(given: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    """llama-server also takes pairs, and false for a ban."""
    try:
        return {token: -100 if bias is False else bias for token, bias in dict(given).items()}
    except (TypeError, ValueError):
        message = "'logit_bias' must be an object, or a list of [token id, bias] pairs."
        raise invalid(message, "logit_bias") from None
