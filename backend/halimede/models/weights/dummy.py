"""Weights for `--load-format dummy`: the same on every run and under every layout."""

import zlib
from collections.abc import Callable
from pathlib import Path

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.weights.formats import Part
from halimede.models.weights.at_load import TABLES
from halimede.models.weights.base import Reader, Weights
from halimede.models.weights.files import slices

_PERIOD = 509  # rows, after which a layer's matrix repeats. So only so many have to be quantized


def named_dtype(checkpoint: Checkpoint) -> torch.dtype:
    named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return getattr(torch, named if named in ("float32", "float16") else "bfloat16")


class RandomWeights(Weights):
    def __init__(self, source: Path, dtype: torch.dtype) -> None:
        super().__init__(source, {})
        self.dtype = dtype

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))[slices(parts)]
        # Drawing billions of numbers takes minutes, so rows are overlapping windows of one short random run.
        run = torch.randn(sum(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.02
        return run.to(self.dtype).as_strided(shape, [1] * len(shape))[slices(parts)].contiguous()

    def reader(self, name: str, shape: tuple[int, ...], expert: int | None, transposed: bool) -> tuple[Reader, int]:
        own = f"{name} {expert}" if expert else name

        def read(rows: range, columns: range) -> torch.Tensor:
            if TABLES.search(name) or shape[-2] <= _PERIOD:
                return self.read(own, shape[-2:], rows, columns)
            distinct = self.read(own, (_PERIOD, shape[-1]), range(_PERIOD), columns)
            return distinct[torch.arange(rows.start, rows.stop) % _PERIOD]

        return read, 0


def quantize_repeating(quantize: Callable[[str, torch.Tensor], Part], name: str, weight: torch.Tensor) -> Part:
    if TABLES.search(name) or len(weight) <= _PERIOD:
        return quantize(name, weight)
    return quantize(name, weight[:_PERIOD])[torch.arange(len(weight)) % _PERIOD]
