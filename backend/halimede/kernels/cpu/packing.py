"""Lays weights out as the panels that tiles.py reads, end to end in huge pages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from halimede.kernels.cpu.compiler import Paired
from halimede.kernels.cpu.simd import LANES
from halimede.kernels.cpu.target import TARGET
from halimede.kernels.cpu.tiles import GROUP_BYTES
from halimede.kernels.interface import GROUP, Activation, Dense, Precision
from halimede.kernels.memory import lazy_bytes
from halimede.kernels.quantize import quantize

_ARENA_BYTES = 1 << 30
_SLAB = 1 << 20  # weights converted at a time, to bound the memory that loading needs


@dataclass
class Packed:
    """Strips of two panels. In a gated matrix they hold the same 16 outputs' gate and value."""

    panels: torch.Tensor | Paired
    bias: torch.Tensor  # in the panels' order
    inputs: int
    outputs: int
    depth: int  # the inputs, padded to whole groups for int8
    strips: int
    panel_size: int
    activation: Activation | None
    gated: bool
    scale: float


class Packer:
    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._arena = torch.empty(0, dtype=torch.uint8)
        self.bytes = 0

    def pack(self, matrices: Sequence[Dense]) -> Packed:
        """One matrix, or several of one shape, one after another."""
        first, int8, dtype = matrices[0], self._precision.int8, self._precision.weights
        outputs, inputs = len(first.weight) // (1 + first.gated), first.weight.shape[1]
        strips = -(-outputs // (LANES if first.gated else 2 * LANES))
        groups = -(-inputs // GROUP)
        depth, panel_size = (groups * GROUP, groups * GROUP_BYTES) if int8 else (inputs, inputs * LANES)
        storage = self._take((len(matrices), 2 * strips, panel_size), torch.int8 if int8 else dtype)
        paired = TARGET.paired and storage.dtype == torch.bfloat16
        slab = max(_SLAB // (inputs * LANES), 1)
        for dense, panels in zip(matrices, storage, strict=True):
            weight = _in_strips(dense.weight, dense.gated).view(-1, LANES, inputs)
            for source, target in zip(weight.split(slab), panels.split(slab), strict=True):
                if int8:
                    _fill_int8(target.view(-1, groups, GROUP_BYTES), source.to(dtype))
                elif paired:
                    target.view(-1, inputs, 8, 2).copy_(source.view(-1, 2, 8, inputs).permute(0, 3, 2, 1))
                else:
                    target.view(-1, inputs, LANES).copy_(source.transpose(1, 2))
        bias = torch.zeros(len(first.weight)) if first.bias is None else first.bias.float()
        return Packed(
            Paired(storage) if paired else storage,
            _in_strips(bias[:, None], first.gated).clone(),
            *(inputs, outputs, depth, strips, panel_size, first.activation, first.gated, float(first.scale)),
        )

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._arena):
            self._arena = lazy_bytes(max(size, _ARENA_BYTES))
        taken, self._arena = self._arena[:size], self._arena[size + -size % 64 :]
        self.bytes += size
        return taken.view(dtype).view(shape)


def _in_strips(weight: torch.Tensor, gated: bool) -> torch.Tensor:
    """The rows, padded with zeros to whole strips."""
    if not gated:
        padding = -len(weight) % (2 * LANES)
        return F.pad(weight, (0, 0, 0, padding)) if padding else weight.contiguous()
    halves = F.pad(weight.unflatten(0, (2, -1)), (0, 0, 0, -(len(weight) // 2) % LANES))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).reshape(-1, weight.shape[1])


def _fill_int8(target: torch.Tensor, source: torch.Tensor) -> None:
    values, scales = quantize(source.flatten(0, 1))
    panels, groups, _ = target.shape
    pairs = values.view(torch.int16).view(panels, LANES, groups, GROUP // 2).permute(0, 2, 3, 1)
    target[..., : GROUP * LANES].view(torch.int16).unflatten(2, (-1, LANES)).copy_(pairs)
    target[..., GROUP * LANES :].view(torch.bfloat16).copy_(scales.view(panels, LANES, groups).transpose(1, 2))
