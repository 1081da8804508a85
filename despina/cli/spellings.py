"""Brings the ways in which people write a value to the one that its settings model reads."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from despina.cli.values import Given, UsageError, Values
from despina.errors import quoted

_SCALED = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)", re.IGNORECASE)
_SPECULATIVE_KEYS = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
}


def respell(name: str, given: Given, is_path: bool = False) -> Given:
    spelling = _SPELLINGS.get(name, absolute_path if is_path else None)
    try:
        return replace(given, value=spelling(given)) if spelling else given
    except (ValueError, RecursionError) as error:
        raise UsageError(f"Invalid {given.origin}: {error}.") from error


def speculative_values(given: Given) -> Values:
    """vLLM's `--speculative-config`, as the options that it stands for."""
    config = respell("speculative_config", given).value
    for key in sorted(config.keys() - _SPECULATIVE_KEYS.keys(), key=str):
        raise UsageError(
            f"{quoted(str(key))} in {given.origin} has no meaning here. Remove it; the keys are "
            f"{', '.join(_SPECULATIVE_KEYS)}."
        )
    if config.get("model") in ("ngram", "[ngram]"):
        config = {**config, "method": "ngram", "model": None}
    return {
        _SPECULATIVE_KEYS[key]: replace(given, value=value, origin=f"'{key}' in {given.origin}")
        for key, value in config.items()
        if value is not None
    }


def absolute_path(given: Given) -> Any:
    """A path in a file is looked for beside that file, and then in the working directory."""
    if not isinstance(given.value, str) or not given.value:
        return given.value
    path = os.path.expanduser(given.value)  # noqa: PTH111 (Path's raises on an unknown user)
    beside, here = (
        os.path.normpath(base / path) for base in (given.folder or Path.cwd(), Path.cwd())
    )
    return here if os.path.lexists(here) and not os.path.lexists(beside) else beside


def _path_if_it_exists(given: Given) -> Any:
    """For options that take either a path or something else, such as a hub id."""
    path = absolute_path(given)
    return path if isinstance(path, str) and os.path.lexists(path) else given.value


def _generation_config(given: Given) -> Any:
    return given.value if given.value in ("auto", "vllm") else absolute_path(given)


def _scaled_number(given: Given) -> Any:
    """As in vLLM, 8k is 8,000 and 8K is 8,192. Kubernetes' 4Gi is binary too."""
    scaled = _SCALED.fullmatch(str(given.value).strip())
    if not scaled:
        return given.value
    number, unit, binary = scaled.groups()
    base = 1024 if binary or unit.isupper() else 1000
    return int(float(number) * base ** (1 + "kmgt".index(unit.lower())))


def _context_length(given: Given) -> Any:
    return None if given.value in ("auto", "-1") else _scaled_number(given)


def _json_object(given: Given) -> dict[str, Any]:
    parsed = json.loads(given.value) if isinstance(given.value, str) else given.value
    if not isinstance(parsed, dict):
        raise ValueError("it must be a JSON object")
    return parsed


def _adapters(given: Given) -> dict[str, Any]:
    entries = given.value if isinstance(given.value, list) else [given.value]
    adapters: dict[str, Any] = {}
    for name, folder in (pair for entry in entries for pair in _adapter_pairs(entry)):
        if name in adapters:
            raise ValueError(f"two adapters are named {quoted(str(name))}")
        adapters[name] = absolute_path(replace(given, value=folder))
    return adapters


def _adapter_pairs(entry: Any) -> list[tuple[str, Any]]:
    """NAME=FOLDER, vLLM's object with a name and a path, or a table of folders by name."""
    match entry:
        case str() if entry.lstrip().startswith(("{", "[")):
            return _adapter_pairs(json.loads(entry))
        case str() if (pair := re.fullmatch(r"([^=]+)=(.+)", entry)) is not None:
            return [(pair[1], pair[2])]
        case {"name": str(name), "path": folder}:
            return [(name, folder)]
        case dict():
            return list(entry.items())
        case list():
            return [pair for item in entry for pair in _adapter_pairs(item)]
        case _:
            raise ValueError('write each adapter as NAME=FOLDER or {"name": ..., "path": ...}')


def _synonyms(**meanings: str) -> Callable[[Given], Any]:
    def translate(given: Given) -> Any:
        if not isinstance(given.value, str):
            return given.value
        return meanings.get(given.value.lower(), given.value.lower())

    return translate


_SPELLINGS: dict[str, Callable[[Given], Any]] = {
    "model": _path_if_it_exists,
    "path": _path_if_it_exists,
    "tokenizer": _path_if_it_exists,
    "spec_model": _path_if_it_exists,
    "chat_template": _path_if_it_exists,
    "tritonserver": _path_if_it_exists,
    "generation_config": _generation_config,
    "lora_modules": _adapters,
    "speculative_config": _json_object,
    "max_model_len": _context_length,
    "max_num_batched_tokens": _scaled_number,
    "kv_cache_memory_bytes": _scaled_number,
    "max_stored_response_bytes": _scaled_number,
    "runner": _synonyms(generate="auto"),
    "log_level": _synonyms(trace="debug", warn="warning"),
    "quantization": _synonyms(),
    "kv_cache_dtype": _synonyms(int8_per_token_head="int8", fp8_per_token_head="fp8_e4m3"),
}
