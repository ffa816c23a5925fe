"""The torch kernels, with Triton's wherever torch would take several passes or read something back from the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.gpu import attention, products, rowwise
from halimede.kernels.gpu.flash import FlashAttention
from halimede.kernels.gpu.store import store_kv
from halimede.kernels.interface import Attention, Batch, Dense, Experts, Norm, Precision, Summing
from halimede.kernels.reference import ReferenceKernels, TorchMatrix


class GpuKernels(ReferenceKernels):
    """Unless `attn` is torch, a step takes padding rows, and its launches depend only on the batch's two counts."""

    def __init__(self, batch: Batch, precision: Precision, attn: str = "default") -> None:
        super().__init__(batch, precision)
        if precision.weights == torch.float16:  # also on the interpreter, which only cannot multiply bfloat16
            self.dtype = torch.float16
        self._attn = attn
        self._paged = FlashAttention(batch.block_size, precision) if attn == "flash-attn" else attention.attend
        self.interrupt: Callable[[Callable[..., object], Sequence[Tensor]], None] | None = None  # takes over `call`

    def prepare_experts(self, experts: Sequence[Dense]) -> TorchMatrix:
        parts = [self.prepare(expert) for expert in experts]
        scales = [part.scales for part in parts if part.scales is not None]
        weight = torch.cat([part.weight for part in parts])
        return replace(parts[0], weight=weight, scales=torch.cat(scales) if scales else None)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        if matrix.scales is None:
            return rowwise.activate(F.linear(x, matrix.weight, matrix.bias), matrix)
        return products.product(x, matrix)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, norm)

    def attention(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        cache = self.cache_views(layer)
        q = store_kv(qkv, layer, None if angles is None else angles.contiguous(), self.batch, *cache)
        out = self.attend(q, layer) if self._attn == "torch" else self._paged(q, layer, self.batch, *cache)
        return out.flatten(1).contiguous()

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return products.mixture(x, router_logits, experts)

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        if self.interrupt:
            self.interrupt(function, rows)
        else:
            function(*rows)

    def all_reduce(self, rows: Tensor, peers: Summing) -> None:
        peers.all_reduce(rows)  # not through `call`: a graph holds NCCL's kernels like any others
