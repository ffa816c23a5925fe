"""How quantized weights, and the activations that meet them, lie in memory.

A panel is 16 outputs, and runs block by block. Each field has a value for every one of the 16:

    block   scale, [zero or min], then its groups
    group   [multipliers], [min multiplier], then its codes

Codes come in words: four inputs of each output, in 64 bytes. Below 8 bits, two words' low nibbles share 64 bytes, and
below 4 bits, four words' low pairs do. The higher bits follow in planes of their own.
fp8 has a word of 16 bytes for each input.

Activations lie in tiles of TILE_ROWS rows, group by group, so that a tile reads one stream. A row's record of a group
is its 32 bytes, their scale, the starts of its two halves' sums, and minus their total. Where each half has a min,
minus each half's total takes the place of the starts. For fp8 it is just 32 floats.
"""

import functools
from typing import NamedTuple

import torch

from halimede.kernels.cpu.linear.dots import Dots
from halimede.kernels.cpu.runtime.simd import LANES
from halimede.kernels.cpu.runtime.target import DOTS, TARGET
from halimede.kernels.weights.formats import FP4_DOUBLED, GROUP, TABLES, Format, Quantized

TILE_ROWS = TARGET.quantized_rows
WORD = 4 * LANES
SCALE, STARTS, TOTAL = GROUP, GROUP + 4, GROUP + 12  # places in a record
HALF_STARTS, HALF_TOTALS = 1, 2


class PanelLayout(NamedTuple):
    """Sizes and places, in bytes."""

    format: Format

    @property
    def fp8(self) -> bool:
        return self.format.floats and self.format.bits == 8

    @property
    def scale_bytes(self) -> int:
        return LANES * getattr(torch, self.format.scale_dtype).itemsize

    @property
    def header(self) -> int:
        return self.scale_bytes + {"none": 0, "zeros": LANES, "mins": self.scale_bytes}[self.format.offset]

    @property
    def runs(self) -> int:
        """A group's multipliers."""
        return self.format.run and GROUP // self.format.run

    @property
    def codes(self) -> int:
        """Their place in a group."""
        return LANES * self.runs * (2 if self.format.offset == "mins" else 1)

    @property
    def group(self) -> int:
        return self.codes + self.format.bits * WORD

    @property
    def record(self) -> int:
        return 4 * GROUP if self.fp8 else TOTAL + 4

    @property
    def low_bits(self) -> int:
        """Those of a code that lie in the first planes."""
        return 1 << self.format.bits.bit_length() - 1

    @property
    def halves(self) -> int:
        """What a record says of each half, or 0 if a group is one run."""
        return (HALF_TOTALS if self.format.offset == "mins" else HALF_STARTS) * (self.runs == 2)

    @property
    def table(self) -> tuple[int, ...]:
        """The values of the codes, if they are looked up."""
        return FP4_DOUBLED if self.format.floats and not self.fp8 else TABLES.get(self.format.table, ())

    @property
    def lift(self) -> int:
        """What a weight's unsigned byte is above its value."""
        if not self.table:
            return self.format.zero
        return -min(self.table) if max(self.table) - min(self.table) < 128 else 128

    @property
    def dots(self) -> Dots:
        return Dots(DOTS, max(self.table) + self.lift if self.table else (1 << self.format.bits) - 1)

    @property
    def zero(self) -> int:
        """A sum starts at minus this times the total of its activations."""
        return self.lift - self.dots.shift

    def panel_bytes(self, depth: int, block: int) -> int:
        return depth // block * self.header + depth // GROUP * self.group


def fill(target: torch.Tensor, rows: Quantized) -> None:
    """Writes whole panels of outputs into [panels, panel bytes]."""
    layout, bits, panels = PanelLayout(rows.format), rows.bits, len(target)
    blocks = target.view(panels, rows.scales.shape[1], -1)
    groups = blocks[..., layout.header :].unflatten(2, (-1, layout.group))

    def across(values: torch.Tensor, *shape: int) -> torch.Tensor:
        """[outputs, values] as bytes, with the 16 outputs of each value side by side."""
        return values.reshape(panels, LANES, -1).transpose(1, 2).contiguous().view(torch.uint8).view(*shape, -1)

    header = (rows.scales, rows.zeros, rows.mins)
    blocks[..., : layout.header] = torch.cat([across(v, *blocks.shape[:2]) for v in header if v is not None], dim=2)
    if fields := [across(v, *groups.shape[:3]) for v in (rows.multipliers, rows.min_multipliers) if v is not None]:
        groups[..., : layout.codes] = torch.cat(fields, dim=3)

    codes = rows.codes.contiguous()
    if not layout.fp8:  # four bytes at a time, which shifts and masks keep apart
        words = codes.view(torch.int32).view(len(codes), -1, 8)
        low, high = layout.low_bits, bits - layout.low_bits
        codes = torch.cat([_planes(words, low), _planes(words >> low, high)], dim=2) if high else _planes(words, low)
    groups[..., layout.codes :] = across(codes, *groups.shape[:3])


def _planes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The lowest `bits` of each byte of a group's eight words, in as many planes."""
    if bits == 8:
        return words
    fields = (words & 0x01010101 * ((1 << bits) - 1)).unflatten(2, (bits, -1)).unbind(3)
    return functools.reduce(torch.bitwise_or, (field << bits * place for place, field in enumerate(fields)))
