"""A checkpoint's weights as a model asks for them: by name, and only a rank's slices. It hides how they are stored."""

import math
import sys
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch

from halimede.kernels.weights.formats import GROUP, LazyWeight, Origin, Part, Quantized
from halimede.models.weights.files import Stored
from halimede.protocol.errors import LoadError

Reader = Callable[[range, range], Part]
"""Reads these outputs and inputs of one matrix."""


class Weights(ABC):
    """Names are those of transformers' checkpoints. A matrix goes by its float's name, however it is stored."""

    dtype: torch.dtype  # of most of the weights that are not quantized
    hollow = False  # the model will not run, so it needs no values

    def __init__(self, source: Path, stored: dict[str, Stored]) -> None:
        self.source, self._stored = source, stored
        self.quantize: Callable[[str, torch.Tensor], Part] | None = None  # applied to every float matrix
        self.least_unit = GROUP
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...] | None:
        """As it is stored, if it is under this very name."""
        return tuple(self._stored[name].shape) if name in self._stored else None

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        """The float tensor of this name and shape, cut to `parts` along its first dimensions."""

    @abstractmethod
    def reader(self, name: str, shape: tuple[int, ...], expert: int | None, transposed: bool) -> tuple[Reader, int]:
        """Checks a matrix. Also gives the number of inputs that share a scale."""

    def read_integers(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Weights that are not stored have the same distinct ones in every row."""
        return torch.arange(shape[-1]).expand(shape)

    def quantized_names(self) -> set[str]:
        """Of the matrices that are stored quantized."""
        return set()

    def was_read(self, name: str) -> bool:
        return name in self._read

    def cache_scales(self, prefix: str) -> tuple[float, float]:
        """Those of an attention layer's keys and values in an FP8 cache, or 1 where the checkpoint has none."""

        def first_of(*names: str) -> float:
            for name in (prefix + name for name in names):
                if (shape := self.shape(name)) is not None:
                    scale = float(self.read(name, shape).max())  # of several heads, the one that clips none
                    if not 0 < scale < math.inf:
                        raise LoadError(f"{self.source}: {name} must be positive and finite (got {scale})")
                    return scale
            return 1.0

        keys, values = (
            first_of(f"{x}_scale", f"attn.{x}_scale", f"{x}_proj.{x}_scale", f"{x}_proj.output_scale", "kv_scale")
            for x in "kv"
        )
        return keys, values

    def matrix(
        self,
        name: str,
        shape: tuple[int, ...],
        outputs: range | None = None,
        inputs: range | None = None,
        expert: int | None = None,
        transposed: bool = False,
    ) -> LazyWeight:
        """A slice of an [outputs, inputs] matrix, or of one `expert` in a stack. It is checked now, and read later.

        `transposed` says that as floats it is stored the other way round.
        """
        rows, columns = range(shape[-2]) if outputs is None else outputs, range(shape[-1]) if inputs is None else inputs
        read, _ = self.reader(name, shape, expert, transposed)

        def load() -> list[Part]:
            part = read(rows, columns)
            if isinstance(part, Quantized):
                self._check_finite(name, part)
            return [self.quantize(name, part) if self.quantize and isinstance(part, torch.Tensor) else part]

        whole = partial(read, range(shape[-2]), range(shape[-1]))
        origin = Origin(name, (shape[-2], shape[-1]), rows, columns, whole=whole)
        return LazyWeight(name, (len(rows), len(columns)), load, (origin,))

    def cut_unit(self, name: str, shape: tuple[int, ...], expert: int | None = None, transposed: bool = False) -> int:
        """Ranks should cut this matrix's inputs at multiples of this, so that they split no block of scales."""
        block = self.reader(name, shape, expert, transposed)[1]
        return max(block if block % GROUP == 0 and block < shape[-1] else 0, self.least_unit)

    def release(self) -> None:  # noqa: B027
        """Let go of any file that was kept open between reads."""

    def skip(self, *prefixes: str) -> None:
        """Notes that the model rightly has no use for the tensors whose names begin so."""
        names = self._sorted_names
        for prefix in prefixes:
            self._read.update(names[bisect_left(names, prefix) : bisect_left(names, prefix + chr(sys.maxunicode))])

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._stored)

    def refuse_unread(self, matters: Callable[[str], bool]) -> None:
        """Raises LoadError if a tensor that matters has not been read: without it, the results would be wrong."""
        unread = sorted(filter(matters, self._stored.keys() - self._read))
        if unread:
            raise LoadError(f"{self.source}: config.json describes a model with no place for {unread[0]:.200}")

    def expect(self, name: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> Stored:
        """Notes a tensor as read. Raises LoadError unless it is there, with this shape and one of these types."""
        if name not in self._stored:
            raise LoadError(f"{self.source}: the checkpoint has no tensor {name}")
        self._read.add(name)
        file, found, dtype = stored = self._stored[name]
        if dtypes and dtype not in dtypes:
            raise LoadError(f"{file}: {name} is {dtype}, not one of {', '.join(map(str, dtypes))}")
        if shape is not None and found != shape:
            raise LoadError(f"{file}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        return stored

    def _check_finite(self, name: str, part: Quantized) -> None:
        spoiled = any(not values.isfinite().all() for values in (part.scales, part.mins) if values is not None)
        spoiled |= part.floats and part.multipliers is not None and bool((part.multipliers & 127 == 127).any())
        if spoiled or (part.floats and part.bits == 8 and (part.codes & 127 == 127).any()):
            raise LoadError(f"{self.source}: {name} has a scale or a weight that is not finite")


def around(inputs: range, unit: int) -> range:
    """The whole units that cover these inputs, by their numbers."""
    return range(inputs.start // unit, -(-inputs.stop // unit))
