"""Triton's entry point. Put this file in a model's version folder, or in backends/halimede/ of a Triton install."""

from halimede.serving.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
