"""The C operator library for ONNX Runtime, and the graph format that uses it."""
