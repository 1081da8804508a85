from despina.backend.embedder import TritonPythonModel

__all__ = ["TritonPythonModel"]
