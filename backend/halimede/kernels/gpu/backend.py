"""Triton's kernels wherever torch would take several passes or read something back from the device, and else torch's.

It shares no operation with the reference kernels, which are its oracle.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import sampling
from halimede.kernels.formats import format_name, joined, segments
from halimede.kernels.gpu import attention, matmul, rowwise
from halimede.kernels.gpu.flash import FlashAttention
from halimede.kernels.gpu.packing import DeviceMatrix, to_device
from halimede.kernels.gpu.store import store_kv
from halimede.kernels.interface import Attention, Batch, Experts, Linear, Norm, Precision, Rope, Summing
from halimede.kernels.paged import PagedKernels, TorchAttention


class GpuKernels(PagedKernels):
    """Unless `attn` is torch, a step takes padding rows, and its launches depend only on the batch's two counts."""

    def __init__(self, batch: Batch, precision: Precision, attn: str = "default") -> None:
        super().__init__(batch, precision)
        self.device = batch.token_ids.device
        interpreted = self.device.type == "cpu" and precision.weights == torch.bfloat16  # which it cannot multiply
        self.dtype = torch.float32 if interpreted else precision.weights
        self._sdpa = TorchAttention()
        self._attend: Callable[..., Tensor] = self._sdpa if attn == "torch" else attention.attend
        if attn == "flash-attn":
            self._attend = FlashAttention(batch.block_size, precision)
        self.interrupt: Callable[[Callable[..., object], Sequence[Tensor]], None] | None = None  # takes over `call`

    def prepare(self, dense: Linear) -> DeviceMatrix:
        return self.prepare_experts([dense])

    def prepare_experts(self, experts: Sequence[Linear]) -> DeviceMatrix:
        first, dtype, prepared = experts[0], self.precision.weights, []
        for parts in zip(*segments([expert.weight for expert in experts], len(experts) > 1, dtype), strict=True):
            prepared.append(weights := to_device(joined(list(parts), dtype), self.device, self.dtype))
            self.weight_bytes += weights.nbytes
            self.formats[format_name(parts[0])] += len(weights.low) * weights.inputs
        bias = None if first.bias is None else self.constant(first.bias, self.dtype)
        return DeviceMatrix(prepared, replace(first, weight=torch.empty(0), bias=bias))

    def embed(self, table: DeviceMatrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        rows, (weights,) = ids[: self.batch.num_tokens] - first, table.segments
        held = (rows >= 0) & (rows < len(weights.low))
        return matmul.lookup(rows * held, weights, self.dtype).mul_(scale).masked_fill_(~held[:, None], 0)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.batch.num_tokens]
        if len(positions) == 1:
            return rope.table.index_select(0, positions[0])
        return torch.take_along_dim(rope.table, positions.T.index_select(1, rope.axes).long(), dim=0)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.batch.logits_indices[: self.batch.num_logits])

    def wrap(self, buffer: Tensor, picked: bool = False) -> Tensor:
        return buffer.narrow(0, 0, min(self.batch.num_logits if picked else self.batch.num_tokens, len(buffer)))

    def linear(self, x: Tensor, matrix: DeviceMatrix) -> Tensor:
        if len(matrix.segments) == 1 and matrix.segments[0].format is None:
            return rowwise.activate(F.linear(x, matrix.segments[0].low, matrix.dense.bias), matrix.dense)
        return matmul.matmul(x, matrix)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, norm)

    def attention(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        cache = self.cache_views(layer)
        q = store_kv(qkv, layer, None if angles is None else angles.contiguous(), self.batch, *cache)
        out = self._attend(q, layer, self.batch, *cache)
        return out.flatten(1).contiguous()

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        return matmul.moe(x, router_logits, experts)

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        if self.interrupt:
            self.interrupt(function, rows)
        else:
            function(*rows)

    def all_reduce(self, rows: Tensor, communicator: Summing) -> None:
        communicator.all_reduce(rows)  # not through `call`: a graph holds NCCL's kernels like any others

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            self._sdpa.new_step()
            return step()

        return replay

    def sample(self, logits: Tensor, choices: Sequence[sampling.SamplingRow]) -> list[sampling.SamplerOutput]:
        return list(sampling.TorchSampler(logits, choices))
