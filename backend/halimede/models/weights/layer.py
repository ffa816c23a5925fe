"""What the readers of quantized dialects share: one layer's tensors, and putting their slices together."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.config.quantization import Quantization
from halimede.kernels.weights.formats import GROUP, Quantized, regroup
from halimede.models.weights.base import Weights, around
from halimede.models.weights.files import TensorFiles
from halimede.protocol.errors import LoadError


@dataclass
class StoredLayer:
    """Shapes and slices here leave out the first dimension of a stack of experts."""

    weights: Weights
    files: TensorFiles
    quantization: Quantization
    name: str
    shape: tuple[int, ...]
    expert: int | None
    transposed: bool = False  # its codes and its grid of scales have the inputs first, as its floats would

    def has(self, name: str) -> bool:
        return name in self.files.stored

    def expect(self, name: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> tuple[int, ...]:
        found = self.weights.expect(name, shape and (*self.shape[:-2], *shape), *dtypes).shape
        return found[len(self.shape) - 2 :]

    def read(self, name: str, *parts: range) -> Tensor:
        if self.expert is None:
            return self.files.read(name, *parts)
        return self.files.read(name, range(self.expert, self.expert + 1), *parts)[0]

    def span(self, name: str, size: int, count: int) -> int:
        """How many of `size` outputs or inputs share each of the `count` scales in the tensor `name`."""
        even = [size // count] if count and size % count == 0 else []
        for span in (*([] if count in (1, size) else self.quantization.spans), *even):
            if -(-size // span) == count:
                return span
        raise self.fault(name, f"has {count} scales for {size} weights, which fits no group size in config.json")

    def fault(self, name: str, cause: str) -> LoadError:
        return LoadError(f"{self.files.stored[name].file}: {name} {cause}")


def unpack(words: Tensor, bits: int) -> Tensor:
    """The values in each row of int32s or bytes, lowest bits first, with a byte for each."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def assemble(
    bits: int,
    codes: Tensor,
    inputs: range,
    span: int,
    scales: Tensor,
    zeros: Tensor | None = None,
    floats: bool = False,
) -> Quantized:
    """`codes` are those of `inputs`. `scales` and `zeros` are those of the spans that these touch."""
    if zeros is not None and (zeros == 1 << (bits - 1)).all():
        zeros = None
    if scales.shape[1] == 1:
        return Quantized(bits, F.pad(codes, (0, -len(inputs) % GROUP)), scales, len(inputs), zeros, floats=floats)
    spans = around(inputs, span)
    if span % GROUP:
        groups = torch.arange(inputs.start, inputs.stop) // span - spans.start
        return replace(regroup(bits, codes, scales, zeros, groups), floats=floats)
    before, depth = inputs.start % span, len(spans) * span
    whole = Quantized(bits, F.pad(codes, (before, depth - before - len(inputs))), scales, depth, zeros, floats=floats)
    return whole.columns(before, before + len(inputs))
