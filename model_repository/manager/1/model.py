from despina.backend.manager import TritonPythonModel

__all__ = ["TritonPythonModel"]
