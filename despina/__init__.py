"""Despina: a language model server for CPUs. The names in `__all__` are public, and no module."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from despina.errors import RequestError, SetupError
    from despina.llm import LLM

__all__ = ["LLM", "RequestError", "SetupError", "__version__"]
__version__ = "0.1.0"

_HOMES = {"LLM": "despina.llm", "RequestError": "despina.errors", "SetupError": "despina.errors"}

# Left alone, ONNX Runtime reports its use to its maker. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Every process of a server imports this package, and none of them needs `LLM`."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
