"""Architectures, their shared layers and the checkpoint loader."""
