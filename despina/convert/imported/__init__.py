"""Models that are already ONNX: exported files, and models in a user's Triton repository."""

from despina.convert.imported.existing import add_decoder, prepare_attached, prepare_triton
from despina.convert.imported.importer import import_graph

__all__ = ["add_decoder", "import_graph", "prepare_attached", "prepare_triton"]
