"""Matrices as the gpu kernels hold them. Quantized codes stay packed, and the kernels unpack them in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from halimede.kernels.formats import Format, Part, Quantized
from halimede.kernels.interface import Linear


class DeviceWeights(NamedTuple):
    """A run of outputs in one format, a row for each. Without a format, `low` is the float weights themselves."""

    low: Tensor  # bytes at 8 bits; else the low nibbles, the even input's first
    inputs: int
    high: Tensor | None = None  # at 5 and 6 bits: the bits above, lowest first
    scales: Tensor | None = None
    offsets: Tensor | None = None  # zeros or mins
    multipliers: Tensor | None = None
    min_multipliers: Tensor | None = None
    order: Tensor | None = None
    format: Format | None = None
    depth: int = 0
    block: int = 0

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self if isinstance(each, Tensor))


@dataclass
class DeviceMatrix:
    segments: list[DeviceWeights]
    dense: Linear  # for all but its weight


def to_device(part: Part, device: torch.device, dtype: torch.dtype) -> DeviceWeights:
    if not isinstance(part, Quantized):
        return DeviceWeights(part.to(device, dtype, copy=True).contiguous(), part.shape[1])

    def moved(values: Tensor | None) -> Tensor | None:
        return None if values is None else values.contiguous().to(device)

    low = part.codes if part.bits == 8 else _packed(part.codes & 15, 4)
    high = _packed(part.codes >> 4, part.bits - 4) if part.bits in (5, 6) else None
    offsets = part.mins if part.zeros is None else part.zeros
    return DeviceWeights(
        low.contiguous().to(device),
        part.inputs,
        moved(high),
        moved(part.scales),
        moved(offsets),
        moved(part.multipliers),
        moved(part.min_multipliers),
        moved(part.order),
        part.format,
        part.depth,
        part.block,
    )


def _packed(values: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (values.unflatten(1, (-1, len(shifts))) << shifts).sum(dim=2, dtype=torch.uint8)
