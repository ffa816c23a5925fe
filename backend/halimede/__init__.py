"""Halimede: an LLM serving engine for the Triton Inference Server."""
