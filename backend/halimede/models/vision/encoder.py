"""The parts of a vision transformer. It runs once an image, on many rows, so plain torch serves on every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.backend import Kernels
from halimede.models.weights.base import Weights

Layer = Callable[[Tensor], Tensor]


class Encoder(ABC):
    def __init__(self, weights: Weights, kernels: Kernels, patch: int, merge: int) -> None:
        """A patch has `patch` pixels a side, and a token `merge` patches a side."""
        self._weights, self._kernels = weights, kernels
        self.patch, self.merge = patch, merge
        self.operands = torch.bfloat16 if kernels.precision.bfloat16_products else kernels.dtype  # of products

    def __call__(self, arrays: dict[str, Any]) -> Tensor:
        """[levels, tokens, the text model's width]. Level 0 stands in for the tokens' embeddings."""
        device = self._kernels.device
        pixels, scale, shift = (torch.tensor(arrays[name], device=device) for name in ("pixels", "scale", "shift"))
        rows, columns = (length // self.patch for length in pixels.shape[-3:-1])
        values = pixels[..., : rows * self.patch, : columns * self.patch, :] * scale.float() + shift.float()
        patches = values.view(-1, rows, self.patch, columns, self.patch, 3).permute(1, 3, 5, 0, 2, 4)
        return torch.stack(self.encode(self.in_token_order(patches.to(self._kernels.dtype)), rows, columns))

    @abstractmethod
    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        """`patches` is [rows * columns, colour, frame, y, x], in token order. An image has one frame."""

    def in_token_order(self, grid: Tensor) -> Tensor:
        """[rows, columns, ...] as [patches, ...], with the patches of a token side by side, to merge by a reshape."""
        return grid.unflatten(1, (-1, self.merge)).unflatten(0, (-1, self.merge)).transpose(1, 2).flatten(0, 3)

    def places(self, rows: int, columns: int) -> Tensor:
        """[patches, 2]: each one's row and column."""
        grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)
        return self.in_token_order(grid).to(self._kernels.device)

    def root(self, tensor: str, *roots: str) -> str:
        """Which of these a tensor's name begins with. Versions of transformers have saved it under each."""
        return next((root for root in roots if root + tensor in self._weights), roots[0])

    def read(self, name: str, *shape: int) -> Tensor:
        return self._keep(self._weights.read(name, shape))

    def _keep(self, values: Tensor) -> Tensor:
        """Weights stay as narrow as the text model's, and are widened for each use."""
        return self._kernels.matrices.memory.copy(values, self._kernels.precision.weights)

    def linear(self, *names: str, shape: tuple[int, ...], biased: bool = True) -> Layer:
        """Several names give their outputs side by side. A convolution over whole patches is such a layer too."""
        weight = self._keep(torch.cat([self._weights.read(name + ".weight", shape).flatten(1) for name in names]))
        bias = (
            self._keep(torch.cat([self._weights.read(name + ".bias", shape[:1]) for name in names])) if biased else None
        )
        operands = self.operands

        def apply(x: Tensor) -> Tensor:
            return F.linear(x.to(operands), weight.to(operands), None if bias is None else bias.to(operands)).to(
                x.dtype
            )

        return apply

    def norm(self, name: str, width: int, eps: float = 1e-6) -> Layer:
        """It folds its input into rows of `width`."""
        weight, bias = (self.read(f"{name}.{part}", width).to(self._kernels.dtype) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x.view(-1, width), (width,), weight, bias, eps)

    def rms_norm(self, name: str, width: int, eps: float = 1e-6, offset: float = 0) -> Layer:
        weight = self.read(name + ".weight", width).float() + offset
        return lambda x: F.rms_norm(x.float(), (width,), weight, eps).to(x.dtype)

    def mlp(
        self, up: str, down: str, sizes: tuple[int, int, int], approximate: str = "tanh", biased: bool = True
    ) -> Layer:
        """`sizes` are those of the input, the middle and the output."""
        first = self.linear(up, shape=(sizes[1], sizes[0]), biased=biased)
        second = self.linear(down, shape=(sizes[2], sizes[1]), biased=biased)
        return lambda x: second(F.gelu(first(x.view(-1, sizes[0])), approximate=approximate))

    def gated_mlp(self, prefix: str, width: int, middle: int, activation: Layer, biased: bool) -> Layer:
        gate, up = (self.linear(f"{prefix}{x}_proj", shape=(middle, width), biased=biased) for x in ("gate", "up"))
        down = self.linear(prefix + "down_proj", shape=(width, middle), biased=biased)
        return lambda x: down(activation(gate(x)) * up(x))


@dataclass
class EncoderBlock:
    heads: int
    operands: torch.dtype
    attention_norm: Layer
    qkv: Layer
    out: Layer
    mlp_norm: Layer
    mlp: Layer

    def __call__(self, x: Tensor, angles: Tensor | None = None, windows: Tensor | None = None) -> Tensor:
        """Every patch sees all the others, or those of its window. A row of `windows` lists them, padded with -1."""
        q, k, v = self.qkv(self.attention_norm(x)).view(len(x), 3, self.heads, -1).unbind(1)
        if angles is not None:
            q, k = rotate(q, angles[:, None]), rotate(k, angles[:, None])
        q, k, v = (part.to(self.operands) for part in (q, k, v))
        if windows is None:
            mixed = _attend(q[None], k[None], v[None])[0]
        else:
            mixed, real = torch.empty_like(x, dtype=self.operands), windows >= 0
            mixed[windows[real]] = _attend(q[windows], k[windows], v[windows], real[:, None, None])[real]
        x = x + self.out(mixed.to(x.dtype))
        return x + self.mlp(self.mlp_norm(x))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """[groups, patches, heads, dims] to [groups, patches, width]."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (low, high), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)
