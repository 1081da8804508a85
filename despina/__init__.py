"""Despina: a language model server for CPUs. Its Python modules are internal."""
