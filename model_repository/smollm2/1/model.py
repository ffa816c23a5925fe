from halimede.serving.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
