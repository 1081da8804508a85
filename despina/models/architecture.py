"""From config.json to a model. A key means what it does in Transformers, or is refused."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pydantic import AliasChoices, ValidationError

from despina.errors import SetupError, quoted
from despina.formats.vision import VisionFormat
from despina.models.config import (
    Config,
    ConfigError,
    InvalidConfig,
    Unsupported,
    explained_config_errors,
)
from despina.models.decoder import Decoder
from despina.models.encoder import Encoder
from despina.models.encoders import BIDIRECTIONAL, ENCODERS
from despina.models.families import FAMILIES, WRAPPERS
from despina.models.family import Family
from despina.models.overrides import apply_overrides, of_text_model

_Model = TypeVar("_Model", Decoder, Encoder)

#: Keys that change what a model computes somewhere, each with the value at which it does nothing.
#: A family that does not read one refuses any other value. Other keys that it does not read are
#: ignored, as Transformers ignores them.
_NEUTRAL_VALUES: Config = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "layer_types": None,
    "partial_rotary_factor": 1.0,
    "per_layer_config": {},
    "pruned_heads": {},
    "query_pre_attn_scalar": None,
    "rope_interleaved": False,
    "rope_local_base_freq": None,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
#: Keys that say what kind of model it is.
_IDENTITY = {"architectures", "auto_map", "model_type"}
#: Keys about training, saving or generating, which not even remote code would compute with.
_BOOKKEEPING = re.compile(
    r"_.*|.*(_token_id|dropout|pdrop|_version|dtype)|unsloth_.*|initializer_range|pretraining_tp|"
    r"quantization_config|"
    r"use_cache|max_window_layers|use_sliding_window|task_specific_params|transformers.js_config"
)
#: Keys of models with experts, recurrent state, or latent or sparse attention. An export of those
#: would need inputs that the stock runner cannot feed, or would freeze one choice of experts.
_NOT_EXPORTABLE = re.compile(
    r"expert|moe_|mamba|ssm_|state_size|conv_|linear_(attn|num|key)|lru_|kv_lora_rank|index(er)?_"
)


def read_architecture(config: Config, origin: str, overrides: Config | None = None) -> Decoder:
    """The text model that config.json describes. `origin` names it in messages."""
    with explained_config_errors(origin):
        return _read_overridden(_text_config(config), overrides, lambda family: family.decoder())


def read_encoder(config: Config, origin: str, overrides: Config | None = None) -> Encoder:
    """Like `read_architecture`, for a model of any family that is only to read texts."""
    with explained_config_errors(origin):
        changed = {**config, **(overrides or {})}
        family = ENCODERS.get(str(changed.get("model_type")), Family)
        if changed.get("auto_map") and not family.replaces_remote_code:
            # That is how a decoder's attention is made to look both ways, with no key to say so.
            raise ConfigError(
                "has remote code, which Despina never runs. If that changes nothing, add "
                """--hf-overrides '{"auto_map": null}'."""
            )
        config = _text_config(config and {**config, "architectures": None})
        return _read_overridden(config, overrides, lambda family: family.encoder())


def read_text_family(config: Config, overrides: Config | None = None) -> Family:
    """The keys that `read_architecture` has accepted."""
    return _read(apply_overrides(_text_config(config), of_text_model(overrides or {})))


def skipped_towers(config: Config, served: VisionFormat | None = None) -> list[str]:
    """The parts of a multimodal model that are not served, such as `audio`."""
    if config.get("model_type") not in WRAPPERS:
        return []
    towers = ["vision", "audio"] if not served else [] if served.audio else ["audio"]
    return [tower for tower in towers if config.get(f"{tower}_config") is not None]


def _text_config(config: Config) -> Config:
    if not config:
        raise ConfigError("has no config.json. Copy it from where the weights came from.")
    family = WRAPPERS.get(str(config.get("model_type")))
    classes = str(config.get("architectures"))
    heads = ("ForCausalLM", "ForConditionalGeneration")
    if "For" in classes and not any(head in classes for head in heads):
        raise ConfigError(
            f"is a {quoted(classes)}, which does not generate text. Give a causal language model."
        )
    if family is None:
        return config
    if not isinstance(text := config.get("text_config"), dict):
        raise InvalidConfig("text_config must be an object")
    outer = {"auto_map": config["auto_map"]} if config.get("auto_map") else {}
    # Whether the head is tied is the wrapper's to say. A head that is stored is used in any case.
    is_tied = config.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
    return {"model_type": family.model_type, **text, **outer, "tie_word_embeddings": is_tied}


def _read_overridden(
    config: Config, overrides: Config | None, describe: Callable[[Family], _Model]
) -> _Model:
    if not overrides:
        return describe(_read(config))
    overrides = of_text_model(overrides)
    changed = apply_overrides(config, overrides)
    family, model = _find_family(changed), describe(_read(changed))
    ignored = overrides.keys() - _known_keys(family)
    with suppress(ConfigError, ValidationError):  # The overrides may be what mends the file.
        if not ignored and model == describe(_read(config)):
            ignored = {
                key for key in overrides.keys() - _IDENTITY if overrides[key] != config.get(key)
            }
    if ignored:
        raise SetupError(
            f"--hf-overrides sets {quoted(min(ignored))}, which changes nothing in this "
            f"{family.model_type} model. Use the names in its config.json, or leave that out."
        )
    return model


def _find_family(config: Config) -> type[Family]:
    model_type = str(config.get("model_type"))
    if config.get("use_bidirectional_attention") and model_type in BIDIRECTIONAL:
        return BIDIRECTIONAL[model_type]
    if family := FAMILIES.get(model_type) or ENCODERS.get(model_type):
        return family
    if config.get("auto_map"):
        raise ConfigError(
            f"needs its own remote code (model_type {quoted(model_type)}), and Despina never runs "
            f"code from a model. {_export_cure(config)}"
        )
    known = sorted([*FAMILIES, *WRAPPERS, *ENCODERS, "whisper"])
    raise ConfigError(
        f"has the unsupported architecture {quoted(model_type)}. Checkpoints of these types "
        f"convert: {', '.join(known)}. {_export_cure(config)}"
    )


def _export_cure(config: Config) -> str:
    text = config.get("text_config")
    keys = {**config, **text} if isinstance(text, dict) else config
    if any(value and _NOT_EXPORTABLE.search(key) for key, value in keys.items()):
        return "An ONNX export of such a model would not run here either: choose another model."
    return "If Optimum can export the model to ONNX, serve that."


def _read(config: Config) -> Family:
    family = _find_family(config)
    if config.get("auto_map") and not family.replaces_remote_code:
        known = {*_known_keys(family), *family.inert_keys}
        unknown = (key for key in config.keys() - known if config[key] is not None)
        if own_keys := sorted(key for key in unknown if not _BOOKKEEPING.fullmatch(key)):
            raise ConfigError(
                f"has remote code, which Despina never runs, and keys that only this code would "
                f"read: {quoted(', '.join(own_keys))}. If they change nothing, serve it as a plain "
                f"""{family.model_type} model with --hf-overrides '{{"auto_map": null}}'."""
            )
    model = family.model_validate(config)
    neutral_values = {**_NEUTRAL_VALUES, "layer_types": model.get_layer_types()}
    for key, neutral in neutral_values.items():
        if key not in family.model_fields and config.get(key) not in (None, neutral):
            raise Unsupported(key, config[key])
    return model


def _known_keys(family: type[Family]) -> set[str]:
    keys = {*_IDENTITY, *_NEUTRAL_VALUES}
    for name, field in family.model_fields.items():
        alias = field.validation_alias or name
        keys.update(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]))
    return keys
