from despina.backend.logits import TritonPythonModel

__all__ = ["TritonPythonModel"]
