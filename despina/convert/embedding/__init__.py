"""Embedding models, rerankers and classifiers, from a checkpoint or an ONNX graph."""
