"""Tells what kind of decoder a graph is from its inputs and outputs, never from its file name."""

import re
from collections.abc import Mapping, Sequence
from typing import get_args

from despina.convert.imported.hints import Hints
from despina.errors import SetupError, quoted
from despina.runners.stock.signature import GraphTensor, Past, Role, Signature

ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {
    "logits_to_keep": "num_logits_to_keep"
}
_PAST_NAME = re.compile(
    r"past(?:_key_values)?(?P<suffix>[._](?:\d+[._](?:key|value)|(?:key|value)[._]\d+))"
)
_PAST_DTYPES = ("float32", "float16", "int8", "uint8")
_HIDDEN_STATES = ("hidden_states", "last_hidden_state")
_MAX_NAMES_SHOWN = 6


def recognise(
    name: str, inputs: Sequence[GraphTensor], outputs: Sequence[GraphTensor], hints: Hints
) -> Signature:
    """`name` is for messages. Raises SetupError for a graph that we could not feed rightly."""
    given = {tensor.name: tensor for tensor in outputs}
    roles = ROLES | {actual: ROLES[usual] for usual, actual in hints.renamed(ROLES).items()}
    known = {roles[tensor.name]: tensor for tensor in inputs if tensor.name in roles}
    others = [tensor for tensor in inputs if tensor.name not in roles]
    presents = {tensor.name: _present_of(tensor, given, hints) for tensor in others}
    if unknown := [tensor.name for tensor in others if presents[tensor.name] is None]:
        raise SetupError(
            f"{name} has inputs that Despina cannot supply: {_listed(unknown)}. It serves text "
            "decoders whose only state is attention keys and values, each shaped [batch, heads, "
            "tokens, head size]. Export the model as one, or serve its safetensors checkpoint."
        )
    logits = given.get(hints.renamed(["logits"]).get("logits", "logits"))
    if "input_ids" not in known or logits is None:
        raise SetupError(
            f"{name} does not take input_ids and return logits: its outputs are "
            f"{_listed(list(given))}. Export it for the task text-generation-with-past."
        )
    _require_any_length(name, known["input_ids"], has_past=bool(others))
    is_single = any(tensor.shape[0] == 1 for tensor in [known["input_ids"], *others])
    return Signature(
        inputs=known,
        past=[_past(name, t, present, hints) for t in others if (present := presents[t.name])],
        logits=logits,
        num_logits=_size(name, "number of logits", logits.shape[-1], hints.vocab_size),
        hidden_states=next(
            (given[key] for key in _HIDDEN_STATES if key in given and given[key].shape[-1]), None
        ),
        max_batch_size=1 if is_single else None,
    )


def _present_of(
    past: GraphTensor, outputs: Mapping[str, GraphTensor], hints: Hints
) -> GraphTensor | None:
    """The output that continues this input, if the input is a layer's keys or values."""
    if len(past.shape) != 4 or past.dtype not in _PAST_DTYPES:
        return None
    names = [hints.present_name(past.name)]
    if match := _PAST_NAME.fullmatch(past.name):
        names += [prefix + match["suffix"] for prefix in ("present", "present_key_values")]
    return next((outputs[name] for name in names if name in outputs), None)


def _past(name: str, past: GraphTensor, present: GraphTensor, hints: Hints) -> Past:
    _, num_heads, length, head_size = past.shape
    if length is not None:
        raise _fixed_length(name, past)
    return Past(
        input=past.name,
        output=present.name,
        dtype=past.dtype,
        num_heads=_size(name, "number of KV heads", num_heads, hints.num_kv_heads),
        head_size=_size(name, "head size", head_size, hints.head_size),
    )


def _require_any_length(name: str, input_ids: GraphTensor, *, has_past: bool) -> None:
    allowed = (None, 1) if has_past else (None,)
    if len(input_ids.shape) != 2 or input_ids.shape[1] not in allowed:
        raise _fixed_length(name, input_ids)


def _fixed_length(name: str, tensor: GraphTensor) -> SetupError:
    shape = [-1 if size is None else size for size in tensor.shape]
    return SetupError(
        f"{name} declares {quoted(tensor.name)} with the shape {shape}, which does not allow a "
        "batch of sequences of any length. Export it again with dynamic axes."
    )


def _size(name: str, what: str, declared: int | None, hinted: int | None) -> int:
    size = declared or hinted
    if size is None:
        raise SetupError(
            f"{name} does not declare its {what}. Put the model's config.json or "
            "genai_config.json beside it, or beside its tokenizer."
        )
    return size


def _listed(names: list[str]) -> str:
    shown = ", ".join(quoted(name) for name in names[:_MAX_NAMES_SHOWN])
    hidden = len(names) - _MAX_NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
