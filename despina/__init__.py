"""Despina: a language model server for CPUs. Its Python modules are internal."""

import os

__version__ = "0.1.0"

# Left alone, ONNX Runtime reports its use to its maker. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
