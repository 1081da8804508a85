"""Despina: a language model server for CPUs. Its Python modules are internal."""

__version__ = "0.1.0"
