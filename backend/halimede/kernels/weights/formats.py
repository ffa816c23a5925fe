"""The forms in which a matrix reaches the kernels: a float tensor, or `Quantized`.

Every checkpoint dialect is read into these with its values unchanged. Kernels know forms, not dialects.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from loguru import logger
from torch import Tensor

from halimede.kernels.memory import lazy_tensor

_HUGE_FROM_BYTES = 2 << 20  # faulting in small pages takes longer than the copy that fills them
GROUP = 32
"""Kernels take inputs in runs of this many. The CPU's round each run of activations to 8 bits."""

FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each E2M1 code, which makes them whole."""

TABLES = {
    "IQ4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "IQ3_S": tuple(range(-15, 16, 2)),
    "IQ3_XXS": (-62, -52, -44, -36, -28, -20, -12, -4, 4, 12, 20, 28, 36, 44, 52, 62),
    "IQ2": (-43, -25, -8, 8, 25, 43, 43, 43),
    "IQ1": (-9, -7, -1, 1, 7, 9, 9, 9),
}
"""What each code stands for, in GGUF's types whose values are not evenly spaced."""

_PER_ROW = ("codes", "scales", "zeros", "mins", "multipliers", "min_multipliers")


class Format(NamedTuple):
    """What a kernel is compiled for."""

    bits: int
    floats: bool
    offset: Literal["none", "zeros", "mins"]
    run: int  # inputs for each multiplier, or 0 if there are none
    scale_dtype: str
    table: str = ""

    @property
    def name(self) -> str:
        return f"{'fp' if self.floats else 'int'}{self.bits}"

    @property
    def zero(self) -> int:
        """The code of 0, where all blocks have the same."""
        return 0 if self.floats or self.table or self.offset != "none" else 1 << (self.bits - 1)


@dataclass(frozen=True)
class Quantized:
    """weight = scale * multiplier * (code - zero) - min * min_multiplier, where all but the scale may be absent.

    A block of inputs shares a scale, and either a zero or a min. With neither, zero is the middle code. Multipliers
    give a block's runs of 16 or 32 scales of their own. With `floats`, a code stands for an E4M3 or E2M1 number,
    and a multiplier's byte for an E4M3 one. With a `table`, a code stands for its entry there.
    """

    bits: int
    codes: Tensor  # uint8 [outputs, depth], a byte for each; the depth is whole blocks, and a block whole GROUPs
    scales: Tensor  # [outputs, blocks]
    inputs: int  # the width of the activations; codes past it meet zeros
    zeros: Tensor | None = None  # uint8 [outputs, blocks]
    mins: Tensor | None = None  # like the scales
    multipliers: Tensor | None = None  # int8 [outputs, runs]
    min_multipliers: Tensor | None = None  # likewise; present if both mins and multipliers are
    floats: bool = False
    order: Tensor | None = None  # int32 [depth]: the input that each code meets, or -1 for none
    table: str = ""  # one of TABLES

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return self.map(lambda values: values[rows])

    @property
    def depth(self) -> int:
        return self.codes.shape[1]

    @property
    def block(self) -> int:
        return self.depth // self.scales.shape[1]

    @property
    def format(self) -> Format:
        run = 0 if self.multipliers is None else self.depth // self.multipliers.shape[1]
        offset: Literal["none", "zeros", "mins"] = "none" if self.mins is None else "mins"
        scale_dtype = dtype_name(self.scales.dtype)
        return Format(self.bits, self.floats, offset if self.zeros is None else "zeros", run, scale_dtype, self.table)

    @property
    def factors(self) -> Tensor | None:
        """What the multipliers stand for."""
        if self.multipliers is None or not self.floats:
            return self.multipliers
        return self.multipliers.view(torch.float8_e4m3fn)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each output."""
        return {name: values for name in _PER_ROW if (values := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return self.with_tensors({name: change(values) for name, values in self.tensors.items()})

    def with_tensors(self, tensors: dict[str, Any]) -> "Quantized":
        return replace(self, **tensors)

    def columns(self, start: int, stop: int) -> "Quantized":
        """These inputs. A cut inside a block leaves smaller blocks, and one inside a GROUP leaves idle codes."""
        first, last = start // GROUP * GROUP, stop + -stop % GROUP
        inside_one = first // self.block == (last - 1) // self.block
        block = last - first if inside_one else math.gcd(self.block, first, last)
        tensors = {}
        for name, values in self.tensors.items():
            span = self.depth // values.shape[1]
            if name in ("scales", "zeros", "mins"):
                tensors[name] = values[:, torch.arange(first, last, block) // span]
            else:
                tensors[name] = values[:, first // span : last // span]
        places = torch.arange(first - start, last - start, dtype=torch.int32)
        order = None if first == start else places.masked_fill((places < 0) | (places >= stop - start), -1)
        return replace(self.with_tensors(tensors), inputs=stop - start, order=order)

    def take_groups(self, groups: Tensor, together: int) -> "Quantized":
        """These GROUPs of inputs. They come in runs of `together` neighbours, each from a multiple of that."""
        block, tensors = math.gcd(self.block, together * GROUP), {}
        for name, values in self.tensors.items():
            span = self.depth // values.shape[1]
            step = block if name in ("scales", "zeros", "mins") else span
            places = (groups[:, None] * GROUP + torch.arange(GROUP)).flatten()[::step]
            tensors[name] = values[:, places // span]
        return replace(self.with_tensors(tensors), inputs=len(groups) * GROUP)

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs]."""

        def spread(values: Tensor) -> Tensor:
            return values.float().repeat_interleave(self.depth // values.shape[1], dim=1)

        if self.table:
            weight = torch.tensor(TABLES[self.table], device=self.codes.device).float()[self.codes.long()]
        elif not self.floats:
            weight = self.codes.float() - (self.format.zero if self.zeros is None else spread(self.zeros))
        elif self.bits == 8:
            weight = self.codes.view(torch.float8_e4m3fn).float()
        else:
            weight = (torch.tensor(FP4_DOUBLED, device=self.codes.device) / 2)[self.codes.long()]
        weight *= spread(self.scales) * (1 if self.factors is None else spread(self.factors))
        if self.mins is not None:
            weight -= spread(self.mins) * (1 if self.min_multipliers is None else spread(self.min_multipliers))
        if self.order is None:
            return weight[:, : self.inputs]
        placed = weight.new_zeros(len(weight), self.inputs + 1)  # the last column takes the idle codes
        placed[:, self.order.long()] = weight
        return placed[:, :-1]


Part = Tensor | Quantized


class Origin(NamedTuple):
    """The part of a checkpoint's matrix that some rows of a weight are."""

    name: str
    shape: tuple[int, int]  # of the whole
    rows: range | Tensor
    columns: range
    flipped: bool = False  # the weight is the transpose of that part
    whole: Callable[[], Part] | None = None  # reads all of that matrix

    @property
    def row_numbers(self) -> Tensor:
        return torch.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else self.rows


@dataclass(frozen=True)
class LazyWeight:
    """A matrix that is read only if the kernels have no packed copy of it. Its parts lie one below another."""

    name: str
    shape: tuple[int, int]
    load: Callable[[], list[Part]]
    origins: tuple[Origin, ...] = ()  # one below another, for LoRA; none if it can have no adapter

    def reordered(self, *rows: Tensor | slice) -> "LazyWeight":
        """With each part's rows in another order."""
        origins = zip(self.origins, rows, strict=False)
        return replace(
            self,
            load=lambda: [part[order] for part, order in zip(self.load(), rows, strict=True)],
            origins=tuple(origin._replace(rows=origin.row_numbers[order]) for origin, order in origins),
        )


Weight = Part | LazyWeight


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_floats(part: Part) -> Tensor:
    return part.dequantize() if isinstance(part, Quantized) else part


def format_name(part: Part) -> str:
    return part.format.name if isinstance(part, Quantized) else dtype_name(part.dtype)


def stack(weights: Sequence[LazyWeight]) -> LazyWeight:
    shape = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    origins = tuple(origin for weight in weights for origin in weight.origins)
    return LazyWeight(weights[0].name, shape, lambda: [part for weight in weights for part in weight.load()], origins)


def regroup(bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor) -> Quantized:
    """Integers whose input k takes column groups[k] of the scales, as with GPTQ's act-order: sorted by group."""
    present, inverse, counts = groups.long().unique(return_inverse=True, return_counts=True)
    sizes = counts + -counts % GROUP
    block = int(sizes[0]) if (sizes == sizes[0]).all() else GROUP
    sources = inverse.argsort(stable=True)
    places = torch.arange(len(groups)) + ((sizes - counts).cumsum(0) - (sizes - counts))[inverse[sources]]
    order = torch.full((int(sizes.sum()),), -1).index_put_((places,), sources)
    columns = present.repeat_interleave(sizes // block)
    plain = torch.equal(order[: len(groups)], torch.arange(len(groups)))
    return Quantized(
        bits,
        F.pad(codes, (0, len(order) - len(groups))) if plain else codes[:, order],
        scales[:, columns],
        len(groups),
        None if zeros is None else zeros[:, columns],
        order=None if plain else order.int(),
    )


def segments(weights: Sequence[Weight], whole: bool, dtype: torch.dtype) -> list[list[Part]]:
    """Each matrix as runs of outputs that have one format. Floats are rounded to `dtype`.

    If `whole`, as for a gated matrix or experts, one kernel must do them all, so differing formats are widened.
    """
    loaded = [weight.load() if isinstance(weight, LazyWeight) else [weight] for weight in weights]
    if whole and len({_kind(part) for parts in loaded for part in parts}) > 1:
        name = weights[0].name if isinstance(weights[0], LazyWeight) else "A matrix"
        logger.warning("{} is widened, since its parts or experts differ in format or in the order of inputs", name)
        loaded = [[as_floats(part) for part in parts] for parts in loaded]
    return [[joined(list(run), dtype) for _, run in groupby(parts, _kind)] for parts in loaded]


def _kind(part: Part) -> tuple[object, ...]:
    if isinstance(part, Tensor):
        return ()
    return part.format, part.block, part.depth, None if part.order is None else part.order.numpy().tobytes()


def joined(parts: Sequence[Part], dtype: torch.dtype) -> Part:
    """Parts of one format, one below another."""
    if isinstance(parts[0], Tensor):
        floats = [part.to(dtype) for part in parts if isinstance(part, Tensor)]
        if len(floats) == 1:
            return floats[0]
        shape = sum(map(len, floats)), *floats[0].shape[1:]
        large = floats[0].is_cpu and floats[0].nbytes >= _HUGE_FROM_BYTES
        return torch.cat(floats, out=lazy_tensor(shape, dtype, huge_pages=True) if large else None)
    each = [part.tensors for part in parts if isinstance(part, Quantized)]
    return parts[0].with_tensors({name: torch.cat([one[name] for one in each]) for name in each[0] if len(each) > 1})
