"""Embedding models, from an ONNX encoder and any files of sentence-transformers beside it."""
