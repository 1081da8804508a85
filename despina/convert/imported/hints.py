"""What config.json and genai_config.json add to a graph: sizes that it leaves open, and names.

Only the model's structure is read. The `search` section holds a sample program's settings, such
as `top_k: 1`, and `session_options` can name libraries to load, so neither is ever looked at.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from despina.sources.source import Source

GENAI_CONFIG = "genai_config.json"


@dataclass(frozen=True)
class Hints:
    vocab_size: int | None = None
    num_kv_heads: int | None = None
    head_size: int | None = None
    context_length: int | None = None
    #: config.json, whole.
    config: dict[str, Any] = field(default_factory=dict)
    #: genai_config.json's names for the graph's inputs and outputs, by their usual ones.
    names: dict[str, str] = field(default_factory=dict)

    def renamed(self, usual_names: Iterable[str]) -> dict[str, str]:
        return {usual: self.names[usual] for usual in usual_names if usual in self.names}

    def present_name(self, past_name: str) -> str:
        """The output that goes with a past input, by patterns such as `past.%d.key`; else ''."""
        for kind in ("key", "value"):
            before, _, after = self.names.get(f"past_{kind}_names", "").partition("%d")
            if match := re.fullmatch(rf"{re.escape(before)}(\d+){re.escape(after)}", past_name):
                return self.names.get(f"present_{kind}_names", "").replace("%d", match[1])
        return ""


def read_hints(*places: tuple[Source, str]) -> Hints:
    """Each place is a source and a folder in it. The first place to have a file wins."""
    model = section(_first_json(places, GENAI_CONFIG), "model")
    decoder = section(model, "decoder")
    config = _first_json(places, "config.json")
    sizes = config | section(config, "text_config") | model | decoder
    names = section(decoder, "inputs") | section(decoder, "outputs")

    def size(*keys: str) -> int | None:
        values = (sizes.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    hidden_size, num_heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    usual_head_size = hidden_size // num_heads if hidden_size and num_heads else None
    return Hints(
        vocab_size=size("vocab_size"),
        num_kv_heads=size("num_key_value_heads") or num_heads,
        head_size=size("head_size", "head_dim") or usual_head_size,
        context_length=size(
            "context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
        ),
        config=config,
        names={usual: actual for usual, actual in names.items() if isinstance(actual, str)},
    )


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _first_json(places: Iterable[tuple[Source, str]], name: str) -> dict[str, Any]:
    found = (source.read_json(str(PurePosixPath(folder, name))) for source, folder in places)
    return next(filter(None, found), {})
