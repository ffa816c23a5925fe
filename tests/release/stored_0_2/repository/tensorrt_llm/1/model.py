from halimede.serving.triton.thin import ThinModel as TritonPythonModel
