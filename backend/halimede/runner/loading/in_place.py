"""Gives a model that is compiled the values of a second load, so that its recorded step or its graphs stay valid.

The second load packs its matrices into the first one's memory. What remains are small tensors, such as norms.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.backend import Kernels
from halimede.kernels.linear import LinearMethod
from halimede.kernels.matrices import MatrixStore
from halimede.models.config import ModelConfig
from halimede.models.decoder import Decoder
from halimede.models.weights.base import Weights

_WITHOUT_WEIGHTS = (Checkpoint, Kernels, LinearMethod, MatrixStore, ModelConfig, Weights)
_PLAIN = (type(None), bool, int, float, str, range, Enum, torch.dtype)


class _Differs(Exception):
    """In a shape or a number that a step has built in, or in something that cannot be looked into."""


def overwrite(old: Decoder, new: Decoder) -> bool:
    """False, with nothing copied, if the step must be compiled again for the new one."""
    if old.matrices.loras or old.features or old.checkpoint.pooling:  # these keep weights outside the decoder
        return False
    try:
        pairs = list(_tensors(old, new, set()))
    except _Differs:
        return False
    for target, values in pairs:
        if target.data_ptr() != values.data_ptr():
            target.copy_(values)
    return True


def _tensors(old: Any, new: Any, seen: set[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Those that lie at the same place in two structures."""
    if type(old) is not type(new):
        raise _Differs
    if isinstance(old, _PLAIN):
        if old != new:
            raise _Differs
        return
    if isinstance(old, _WITHOUT_WEIGHTS) or id(old) in seen:
        return
    seen.add(id(old))
    if isinstance(old, Tensor):
        if (old.shape, old.dtype, old.stride()) != (new.shape, new.dtype, new.stride()):
            raise _Differs
        yield old, new
        return
    ours, theirs = _members(old), _members(new)
    if ours.keys() != theirs.keys():
        raise _Differs
    for name, member in ours.items():
        yield from _tensors(member, theirs[name], seen)


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not type(value).__module__.startswith("halimede."):
        raise _Differs
    return {name: getattr(value, name) for name in getattr(value, "__dict__", None) or value.__slots__}
