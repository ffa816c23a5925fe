"""Lays weights out as the panels that the tiles read, end to end in huge pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from halimede.kernels.cpu import compact, quantized_layout
from halimede.kernels.cpu.simd import LANES
from halimede.kernels.formats import Format, Part, Quantized
from halimede.kernels.memory import lazy_bytes

_ARENA_BYTES = 1 << 30
_SLAB = 1 << 20  # weights converted at a time, to bound the memory that loading needs


@dataclass
class Panels:
    """Strips of two panels, for each of some matrices of one shape. In a gated one they hold 16 gates and their values.

    `tensors` has `panels`, a row for each. Compact bfloat16 adds each column's `scales`, each strip's `firsts` among
    the `strays`, and those: 32 x input + column in the strip, then a float32's bits. A quantized one may add `order`.
    """

    tensors: dict[str, Tensor]
    name: str  # of the format
    outputs: int
    inputs: int
    strips: int  # of one matrix
    format: Format | None = None
    depth: int = 0  # of a quantized format, like `block`
    block: int = 0


class WeightMemory:
    """Hands out memory in order, so that a step reads its weights as one stream."""

    def __init__(self) -> None:
        self.bytes = 0
        self._free = torch.empty(0, dtype=torch.uint8)

    def peek(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What `take` would give."""
        needed = torch.Size(shape).numel() * dtype.itemsize
        if needed > len(self._free):
            self._free = lazy_bytes(max(needed, _ARENA_BYTES))
        return self._free[:needed].view(dtype).view(*shape)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        taken = self.peek(shape, dtype)
        self._free = self._free[taken.nbytes + -taken.nbytes % 64 :]
        self.bytes += taken.nbytes
        return taken


def pack(matrices: Sequence[Part], gated: bool, memory: WeightMemory) -> Panels:
    """Matrices of one shape and format, one after another."""
    first = matrices[0]
    outputs, inputs = len(first) // (1 + gated), first.inputs if isinstance(first, Quantized) else first.shape[1]
    strips = -(-outputs // (LANES if gated else 2 * LANES))
    count, rows = 2 * strips * len(matrices), strip_rows(len(first), gated)

    def slabs() -> Iterator[tuple[slice, Any]]:
        """Some panels' places, and their rows of weights."""
        start = 0
        for matrix in matrices:
            for some in rows.split(max(_SLAB // (inputs * LANES), 1) * LANES):
                yield slice(start, start := start + len(some) // LANES), matrix[some]

    if isinstance(first, Quantized):
        size = quantized_layout.PanelLayout(first.format).panel_bytes(first.depth, first.block)
        tensors = {"panels": memory.take((count, size), torch.uint8)} | (
            {} if first.order is None else {"order": first.order}
        )
        for place, slab in slabs():
            quantized_layout.fill(tensors["panels"][place], slab)
        return Panels(tensors, first.format.name, outputs, inputs, strips, first.format, first.depth, first.block)

    if first.dtype != torch.bfloat16 or (tensors := _compact(slabs(), count, inputs, memory)) == {}:
        tensors = {"panels": memory.take((count, inputs * LANES), first.dtype)}
        for place, slab in slabs():
            tensors["panels"][place].view(-1, inputs, LANES).copy_(slab.view(-1, LANES, inputs).transpose(1, 2))
    return Panels(tensors, str(first.dtype).removeprefix("torch."), outputs, inputs, strips)


def strip_rows(count: int, gated: bool) -> Tensor:
    """The row that each column of the panels holds. The last strip is filled up with repeats, which nothing keeps."""
    if not gated:
        return torch.arange(count + -count % (2 * LANES)).clamp(max=count - 1)
    half = count // 2
    gates = torch.arange(half + -half % LANES).clamp(max=half - 1).view(-1, LANES)
    return torch.stack([gates, gates + half], dim=1).flatten()


def _compact(slabs: Iterator[tuple[slice, Tensor]], count: int, inputs: int, memory: WeightMemory) -> dict[str, Tensor]:
    """Empty if the weights do not suit the format."""
    shape = count, inputs // compact.UNIT * compact.UNIT_WORDS
    words, scales = memory.peek(shape, torch.int32), torch.empty(count, LANES)
    strips, strays = [], []
    for place, rows in slabs:
        if (coded := compact.encode(rows)) is None:
            return {}
        words[place], scales[place] = coded.words.flatten(1).view(torch.int32), coded.scales.view(-1, LANES)
        outputs, depths = coded.places[:, 0] + place.start * LANES, coded.places[:, 1]
        strips.append(outputs // (2 * LANES))
        spots = (depths * 2 * LANES + outputs % (2 * LANES)).int()
        strays.append(torch.stack([spots, coded.strays.view(torch.int32)], dim=1))
    firsts = torch.searchsorted(torch.cat(strips), torch.arange(count // 2 + 1), out_int32=True)
    return {"panels": memory.take(shape, torch.int32), "scales": scales, "firsts": firsts, "strays": torch.cat(strays)}
