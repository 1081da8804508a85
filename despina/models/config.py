"""A checkpoint's config.json, checked, with its family's defaults and under Llama's names."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from despina.errors import SetupError, quoted
from despina.models.families import FAMILIES, Family

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LayerType = Literal["full_attention", "sliding_attention"]

#: Options that change what a model computes, each with the value at which it does nothing. Any
#: other value is refused, unless the family lists the option. Transformers ignores keys that it
#: does not know, and so do we.
_NEUTRAL_VALUES: Mapping[str, object] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1.0,
    "pruned_heads": {},
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "rope_interleaved": False,
    "rope_local_base_freq": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
_CURES = {"quantization_config": "Give the unquantised checkpoint; --quantization shrinks it."}
_EXPORT_CURE = "Export the model to ONNX with Optimum and serve that."


class Config(BaseModel):
    model_config = ConfigDict(frozen=True)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    intermediate_size: PositiveInt | None = None
    hidden_act: Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    query_pre_attn_scalar: Positive | None = None

    max_position_embeddings: int = Field(2048, ge=2)
    original_max_position_embeddings: PositiveInt | None = None
    partial_rotary_factor: float | None = None
    rope_theta: Positive = 10_000
    rope_local_base_freq: Positive | None = None
    #: Transformers 4 writes `rope_scaling`. Version 5 writes `rope_parameters`, with theta inside.
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: PositiveInt = 1
    layer_types: list[LayerType] | None = None


def find_family(raw: Mapping[str, Any], origin: str) -> Family:
    if not raw:
        raise SetupError(f"{origin} has no config.json. Copy it from where the weights came from.")
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES and "auto_map" in raw:
        raise SetupError(
            f"{origin} needs its own remote code (model_type {quoted(model_type)}), and Despina "
            f"never runs code from a model. {_EXPORT_CURE}"
        )
    if model_type not in FAMILIES:
        raise SetupError(
            f"{origin} has the unsupported architecture {quoted(model_type)}. Checkpoints of "
            f"these types convert: {', '.join(FAMILIES)}, idefics3. {_EXPORT_CURE}"
        )
    classes = str(raw.get("architectures"))
    if "For" in classes and "ForCausalLM" not in classes:
        raise SetupError(
            f"{origin} is a {quoted(classes)}, which does not generate text. Give a causal "
            "language model."
        )
    return FAMILIES[model_type]


def read_config(raw: Mapping[str, Any], family: Family, origin: str) -> Config:
    for name, neutral in _NEUTRAL_VALUES.items():
        if name not in family.options and raw.get(name) not in (None, neutral):
            raise unsupported(origin, name, raw[name])
    not_its_own = {*family.spellings, *_NEUTRAL_VALUES.keys() - family.options.keys()}
    common = {name: raw[name] for name in raw.keys() - not_its_own}
    respelt = {ours: raw[theirs] for ours, theirs in family.spellings.items() if theirs in raw}
    try:
        return Config.model_validate({**family.options, **common, **respelt})
    except ValidationError as error:
        raise explain_config(error, origin, family.spellings) from error


def unsupported(origin: str, option: str, value: object) -> SetupError:
    return SetupError(
        f"{origin} sets {option} to {quoted(json.dumps(value))} in config.json, which Despina "
        f"does not implement for this family. {_CURES.get(option, _EXPORT_CURE)}"
    )


def explain_config(error: ValidationError, origin: str, spellings: Mapping[str, str]) -> SetupError:
    problem = error.errors()[0]
    option = spellings.get(str(problem["loc"][0]), str(problem["loc"][0]))
    if problem["type"] in ("literal_error", "extra_forbidden"):
        return unsupported(origin, option, problem["input"])
    return invalid_config(origin, f"{option}: {problem['msg']}")


def invalid_config(origin: str, problem: str) -> SetupError:
    return SetupError(f"{origin} has an invalid config.json ({problem}). Restore the original.")
