"""The KV cache as the torch and gpu kernels lay it out, which is also how FlashAttention reads it."""

from typing import NamedTuple

import torch
from torch import Tensor

from halimede.kernels.cache import CacheLayout, Runs
from halimede.kernels.layers import Attention


class LayerCache(NamedTuple):
    values: Tensor  # [blocks, K or V, token, head, dim]. A latent is a K
    scales: Tensor | None  # for int8: the same, with one number for a head

    @property
    def arguments(self) -> dict[str, object]:
        """As the gpu kernels take it."""
        strides = {
            "block_stride": self.values.stride(0),
            "scale_stride": 0 if self.scales is None else self.scales.stride(0),
        }
        return {"cache": self.values, "scales": self.scales, **strides}


class TokenMajorLayout(CacheLayout):
    name = "that of the GPU and torch kernels"

    def layer_bytes(self, layer: Attention) -> int:
        head = layer.head_dim * self.dtype.itemsize + (4 if self.dtype == torch.int8 else 0)
        return (1 if layer.latent else 2) * self.block_size * layer.kv_heads * head

    def head_runs(self, layer: Attention, head: int) -> list[Runs]:
        rows, size = (1 if layer.latent else 2) * self.block_size, layer.head_dim * self.dtype.itemsize
        values = Runs(layer.place.offset + head * size, size, rows, layer.kv_heads * size)
        scales = Runs(layer.place.offset + rows * values.stride + 4 * head, 4, rows, 4 * layer.kv_heads)
        return [values, scales] if self.dtype == torch.int8 else [values]

    def views(self, cache: Tensor, layer: Attention) -> LayerCache:
        shape, start = (1 if layer.latent else 2, self.block_size, layer.kv_heads), layer.place.offset
        split = start + shape[0] * shape[1] * shape[2] * layer.head_dim * self.dtype.itemsize
        values = cache[:, start:split].view(self.dtype).unflatten(1, (*shape, -1))
        if self.dtype != torch.int8:
            return LayerCache(values, None)
        scales = cache[:, split : start + self.layer_bytes(layer)]
        return LayerCache(values, scales.view(torch.float32).unflatten(1, (*shape, 1)))
