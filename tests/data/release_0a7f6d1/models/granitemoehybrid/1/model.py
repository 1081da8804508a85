from despina.backend.decoder import TritonPythonModel

__all__ = ["TritonPythonModel"]
