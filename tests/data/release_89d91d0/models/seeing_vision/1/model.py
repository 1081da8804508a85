from despina.backend.vision import TritonPythonModel

__all__ = ["TritonPythonModel"]
