from despina.backend.encoder import TritonPythonModel

__all__ = ["TritonPythonModel"]
