"""Reads a checkpoint's weights, in any dialect, into the forms of kernels/weights/formats.py."""
