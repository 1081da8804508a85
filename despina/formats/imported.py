"""The files beside a graph that came as an ONNX export, and not from a checkpoint."""

from pathlib import Path

SIGNATURE_FILE = "signature.json"
#: Beside a graph that was rewritten for the paged runner, the graph as it came.
ORIGINAL_GRAPH_FILE = "original.onnx"


def is_imported(graph_folder: Path) -> bool:
    return (graph_folder / SIGNATURE_FILE).exists()
