"""Weights that take the place of a checkpoint's own, while the engine runs."""

from msgspec import Struct

FIRST_VERSION = "default"  # vLLM's label for the weights that were loaded at the start


class WeightUpdate(Struct, frozen=True):
    folder: str
    dtype: str  # that the engine runs in, whatever these files hold
    fingerprints: tuple[str, ...]  # of those files on node 0, when they were checked
