"""What a config means: every size, and each layer's window and rotation."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from despina.models.config import (
    Config,
    LayerType,
    find_family,
    invalid_config,
    read_config,
    unsupported,
)
from despina.models.families import Family
from despina.models.rope import Rope, read_rope

_log = logging.getLogger(__name__)

_MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Layer:
    window: int | None
    rope: Rope | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    config: Config
    num_kv_heads: int
    head_size: int
    mlp_size: int
    context_length: int
    layers: tuple[Layer, ...]


def read_architecture(raw: Mapping[str, Any], origin: str) -> Architecture:
    """Reads config.json. `origin` names the model in messages."""
    family = find_family(raw, origin)
    config = read_config(raw, family, origin)
    num_kv_heads = config.num_key_value_heads or config.num_attention_heads
    if config.num_attention_heads % num_kv_heads:
        raise invalid_config(origin, "num_key_value_heads must divide num_attention_heads")
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    if head_size % 2 or not 0 < head_size <= _MAX_HEAD_SIZE:
        raise unsupported(origin, "head_dim", head_size)
    layer_types = config.layer_types or _default_layer_types(config, family)
    if len(layer_types) != config.num_hidden_layers:
        raise invalid_config(origin, "layer_types must have an entry for each layer")
    window = config.sliding_window if config.use_sliding_window else None
    is_rotary = family.layout.position_embedding is None
    layers = tuple(
        Layer(
            window if layer_type == "sliding_attention" else None,
            read_rope(config, layer_type, head_size, origin) if is_rotary else None,
        )
        for layer_type in layer_types
    )
    mlp_size = config.intermediate_size or 4 * config.hidden_size
    context_length = _context_length(config, layers, origin)
    return Architecture(family, config, num_kv_heads, head_size, mlp_size, context_length, layers)


def _default_layer_types(config: Config, family: Family) -> list[LayerType]:
    def is_windowed(index: int) -> bool:
        match family.windowed_layers:
            case "all":
                return True
            case "from_max_window_layers":
                return index >= config.max_window_layers
            case "all_but_every_nth":
                return (index + 1) % config.sliding_window_pattern != 0

    indexes = range(config.num_hidden_layers)
    return ["sliding_attention" if is_windowed(i) else "full_attention" for i in indexes]


def _context_length(config: Config, layers: tuple[Layer, ...], origin: str) -> int:
    limits = [layer.rope.max_length for layer in layers if layer.rope and layer.rope.max_length]
    length = min([config.max_position_embeddings, *limits])
    if length < config.max_position_embeddings:
        _log.warning(
            "%s is served with a context of %d tokens: longrope's long_factor, which it needs "
            "beyond that, is not implemented.",
            origin,
            length,
        )
    return length
