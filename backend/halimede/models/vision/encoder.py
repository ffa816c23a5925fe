"""The parts of a vision transformer. It runs once an image, on many rows, so plain torch serves on every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.interface import Kernels
from halimede.models.weights.base import Weights

Layer = Callable[[Tensor], Tensor]
Block = Callable[[Tensor, Tensor | None], Tensor]


class Encoder(ABC):
    def __init__(self, weights: Weights, kernels: Kernels, prefix: str, patch: int, merge: int) -> None:
        """A patch has `patch` pixels a side, and a token `merge` patches a side."""
        self._weights, self._kernels, self._prefix = weights, kernels, prefix
        self.patch, self.merge = patch, merge

    def __call__(self, arrays: dict[str, Any]) -> Tensor:
        """[levels, tokens, the text model's width]. Level 0 stands in for the tokens' embeddings."""
        device = self._kernels.device
        pixels, scale, shift = (torch.tensor(arrays[name], device=device) for name in ("pixels", "scale", "shift"))
        rows, columns = (length // self.patch for length in pixels.shape[:2])
        values = pixels[: rows * self.patch, : columns * self.patch] * scale.float() + shift.float()
        patches = values.view(rows, self.patch, columns, self.patch, 3).permute(0, 2, 4, 1, 3)
        return torch.stack(self.encode(self.in_token_order(patches.to(self._kernels.dtype)), rows, columns))

    @abstractmethod
    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        """`patches` is [rows * columns, colour, y, x], in token order."""

    def in_token_order(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] as [patches, ...], with the patches of a token side by side, to merge by a reshape."""
        return grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2).flatten(0, 3)

    def read(self, name: str, *shape: int) -> Tensor:
        """Weights stay as narrow as the text model's, and are widened for each use."""
        values = self._kernels.constant(self._weights.read(self._prefix + name, shape), self._kernels.precision.weights)
        self._kernels.weight_bytes += values.nbytes
        return values

    def linear(self, *names: str, shape: tuple[int, ...], biased: bool = True) -> Layer:
        """Several names give their outputs side by side. A convolution over whole patches is such a layer too."""
        weight = torch.cat([self.read(name + ".weight", *shape).flatten(1) for name in names])
        bias = torch.cat([self.read(name + ".bias", shape[0]) for name in names]) if biased else None
        return lambda x: F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def norm(self, name: str, width: int, eps: float = 1e-6) -> Layer:
        """It folds its input into rows of `width`."""
        weight, bias = (self.read(f"{name}.{part}", width).to(self._kernels.dtype) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x.view(-1, width), (width,), weight, bias, eps)

    def mlp(self, up: str, down: str, sizes: tuple[int, int, int], approximate: str = "tanh") -> Layer:
        """`sizes` are those of the input, the middle and the output."""
        first, second = self.linear(up, shape=(sizes[1], sizes[0])), self.linear(down, shape=(sizes[2], sizes[1]))
        return lambda x: second(F.gelu(first(x.view(-1, sizes[0])), approximate=approximate))


def block(heads: int, attention_norm: Layer, qkv: Layer, out: Layer, mlp_norm: Layer, mlp: Layer) -> Block:
    """A layer in which every patch sees all the others. Its second argument is RoPE's angles, if it has any."""

    def run(x: Tensor, angles: Tensor | None) -> Tensor:
        q, k, v = qkv(attention_norm(x)).view(1, len(x), 3, heads, -1).permute(2, 0, 3, 1, 4)
        if angles is not None:
            q, k = _rotate(q, angles), _rotate(k, angles)
        x = x + out(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        return x + mlp(mlp_norm(x))

    return run


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
