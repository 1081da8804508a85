from despina.backend.stage import TritonPythonModel

__all__ = ["TritonPythonModel"]
