"""Lays weights out as the panels that tiles.py reads, end to end in huge pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from halimede.kernels.cpu import compact, integers
from halimede.kernels.cpu.integers import GROUP_BYTES
from halimede.kernels.cpu.simd import LANES
from halimede.kernels.interface import GROUP, Activation, Linear, Precision
from halimede.kernels.memory import lazy_bytes

_ARENA_BYTES = 1 << 30
_SLAB = 1 << 20  # weights converted at a time, to bound the memory that loading needs


class Panels(NamedTuple):
    """The last three fields are for the compact format."""

    panels: torch.Tensor
    panel_size: int
    scales: torch.Tensor = torch.empty(1)  # of each column
    firsts: torch.Tensor = torch.empty(1, dtype=torch.int32)  # each strip's first stray, and then their count
    strays: torch.Tensor = torch.empty(1, dtype=torch.int32)  # 32 x input + column in the strip, then a float32's bits


@dataclass
class Packed:
    """Strips of two panels. In a gated matrix they hold the same 16 outputs' gate and value."""

    weights: Panels
    bias: torch.Tensor  # in the panels' order
    inputs: int
    outputs: int
    depth: int  # the inputs, padded to whole groups for int8
    strips: int
    activation: Activation | None
    gated: bool
    scale: float


class Packer:
    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._arena = torch.empty(0, dtype=torch.uint8)
        self.bytes = 0

    def pack(self, matrices: Sequence[Linear]) -> Packed:
        """One matrix, or several of one shape, one after another."""
        first, int8, dtype = matrices[0], self._precision.int8, self._precision.weights
        outputs, inputs = len(first.weight) // (1 + first.gated), first.weight.shape[1]
        strips = -(-outputs // (LANES if first.gated else 2 * LANES))
        panels, groups = 2 * strips * len(matrices), -(-inputs // GROUP)

        def slabs() -> Iterator[tuple[slice, torch.Tensor]]:
            """Some panels' places, and their rows of weights."""
            start = 0
            for dense in matrices:
                for rows in _in_strips(dense.weight, dense.gated).split(max(_SLAB // (inputs * LANES), 1) * LANES):
                    yield slice(start, start := start + len(rows) // LANES), rows.to(dtype)

        weights = self._compact(slabs(), panels, inputs) if dtype == torch.bfloat16 and not int8 else None
        if weights is None:
            size = groups * GROUP_BYTES if int8 else inputs * LANES
            weights = Panels(self._room(panels, size, torch.int8 if int8 else dtype), size)
            for place, rows in slabs():
                if int8:
                    integers.fill(weights.panels[place].view(-1, groups, GROUP_BYTES), rows)
                else:
                    weights.panels[place].view(-1, inputs, LANES).copy_(rows.view(-1, LANES, inputs).transpose(1, 2))
        self._arena = self._arena[weights.panels.nbytes + -weights.panels.nbytes % 64 :]
        self.bytes += weights.panels.nbytes
        bias = torch.zeros(len(first.weight)) if first.bias is None else first.bias.float()
        return Packed(
            weights,
            _in_strips(bias[:, None], first.gated).clone(),
            *(inputs, outputs, groups * GROUP if int8 else inputs, strips),
            *(first.activation, first.gated, float(first.scale)),
        )

    def _compact(self, slabs: Iterator[tuple[slice, torch.Tensor]], panels: int, inputs: int) -> Panels | None:
        size = inputs // compact.UNIT * compact.UNIT_WORDS
        words, scales = self._room(panels, size, torch.int32), torch.empty(panels, LANES)
        strips, strays = [], []
        for place, rows in slabs:
            if (coded := compact.encode(rows)) is None:
                return None
            words[place], scales[place] = coded.words.flatten(1).view(torch.int32), coded.scales.view(-1, LANES)
            outputs, depths = coded.places[:, 0] + place.start * LANES, coded.places[:, 1]
            strips.append(outputs // (2 * LANES))
            spots = (depths * 2 * LANES + outputs % (2 * LANES)).int()
            strays.append(torch.stack([spots, coded.strays.view(torch.int32)], dim=1))
        firsts = torch.searchsorted(torch.cat(strips), torch.arange(panels // 2 + 1), out_int32=True)
        return Panels(words, size, scales, firsts, torch.cat(strays))

    def _room(self, panels: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """The start of the arena, which `pack` takes once it has filled it."""
        needed = panels * size * dtype.itemsize
        if needed > len(self._arena):
            self._arena = lazy_bytes(max(needed, _ARENA_BYTES))
        return self._arena[:needed].view(dtype).view(panels, size)


def _in_strips(weight: torch.Tensor, gated: bool) -> torch.Tensor:
    """The rows, padded with zeros to whole strips."""
    if not gated:
        padding = -len(weight) % (2 * LANES)
        return F.pad(weight, (0, 0, 0, padding)) if padding else weight.contiguous()
    halves = F.pad(weight.unflatten(0, (2, -1)), (0, 0, 0, -(len(weight) // 2) % LANES))
    return halves.unflatten(1, (-1, LANES)).transpose(0, 1).reshape(-1, weight.shape[1])
