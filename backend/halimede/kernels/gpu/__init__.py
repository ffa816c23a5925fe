"""Kernels in the Triton language. They have run on Triton's interpreter and been compiled, but never run on a GPU."""
