"""Graphs that are already ONNX: reading, recognising, checking and rewriting them."""
