from halimede.serving.triton.model import TritonPythonModel
