"""Triton's kernels wherever torch would take several passes or read something back from the device, and else torch's.

It shares no operation with the reference kernels, which are its oracle.
"""

from typing import Any

import torch
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.backend import Precision
from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.eager.attention import TorchAttention
from halimede.kernels.eager.backend import EagerKernels, EagerOps
from halimede.kernels.gpu import delta, lora, rowwise, store
from halimede.kernels.gpu.attention import TritonAttention
from halimede.kernels.gpu.flash import FlashAttention
from halimede.kernels.gpu.interpreter import mend_interpreter
from halimede.kernels.gpu.linear import ExpertRoutes, PackedLinear, UnquantizedLinear
from halimede.kernels.gpu.moe import GpuMoe
from halimede.kernels.gpu.sampler import GpuSampler
from halimede.kernels.layers import Attention, DeltaRule, Norm, Rope
from halimede.kernels.linear import Matrix
from halimede.kernels.ops import TensorParallel
from halimede.kernels.weights.lora import AdapterRoom

LINEAR_METHODS = [
    UnquantizedLinear(),
    PackedLinear(),
]
ATTENTION_BACKENDS: list[AttentionBackend[EagerOps, Tensor, Any]] = [
    TritonAttention(),
]


class GpuKernels(EagerKernels):
    """Unless `attn` is torch, a step takes padding rows, and its launches depend only on its context."""

    def __init__(
        self, batch: Batch, precision: Precision, adapters: AdapterRoom | None = None, attn: str = "default"
    ) -> None:
        dtype, backends = precision.weights, ATTENTION_BACKENDS
        if batch.token_ids.device.type == "cpu":
            mend_interpreter()
            dtype = torch.float32 if dtype == torch.bfloat16 else dtype  # which it cannot multiply
        if attn == "torch":
            backends = [TorchAttention()]
        elif attn == "flash-attn":
            backends = [FlashAttention(batch.block_size, precision)]
        super().__init__(batch, precision, adapters, dtype, LINEAR_METHODS, backends)
        self.moe, self.sampler = GpuMoe(), GpuSampler()

    def ops(
        self, context: StepContext, cache: Tensor, peers: TensorParallel | None = None, picked: bool = False
    ) -> "GpuOps":
        return GpuOps(self, context, cache, peers, picked)


class GpuOps(EagerOps):
    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        (segment,) = table.segments
        found = segment.method.embed(self, segment.weights, ids, first, scale)
        term = self.lora_of(table)
        return lora.add_rows(found, ids[: self.rows] - first, term, self.adapters, scale) if term else found

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return rowwise.activate(self._adapt(self.multiply(x, matrix), x, matrix), matrix)

    def linear_heads(self, x: Tensor, matrices: Matrix, heads: int) -> Tensor:
        """Each head of a row goes to the expert of its own number."""
        members = torch.arange(len(x) * heads, dtype=torch.int32, device=x.device).view(-1, heads).T.contiguous()
        routes = ExpertRoutes(members, members.new_full((heads,), len(x)))
        return self._adapt(self.multiply(x.view(members.numel(), -1), matrices, routes).view(len(x), -1), x, matrices)

    def _adapt(self, y: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        term = self.lora_of(matrix)
        return lora.add_term(y, x, term, self.adapters) if term else y

    def concat(self, x: Tensor, y: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)), y.unflatten(1, (heads, -1))], dim=2).flatten(1)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return rowwise.gate(x, logits)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.add(x, y)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, norm)

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.rows]
        if len(positions) == 1:
            return rope.table.index_select(0, positions[0])
        return torch.take_along_dim(rope.table, positions.T.index_select(1, rope.axes).long(), dim=0)

    def store_kv(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        queries = self.mixer_rows("input", len(qkv), layer.heads, layer.head_dim)
        run = store.store_latent if layer.latent else store.store_kv
        run(queries, qkv, layer, None if angles is None else angles.contiguous(), self.batch, self.cache_of(layer))
        return queries

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        return delta.delta_rule(x, layer, self.batch, self.context.sequences, self.cache.view(torch.float32))

    def mixer_rows(self, use: str, count: int, *shape: int) -> Tensor:
        """For the input or the output of an operation in which tokens meet."""
        return torch.empty(count, *shape, dtype=self.kernels.dtype, device=self.kernels.device)

    def pick(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.batch.logits_indices[: self.rows])

    def wrap(self, buffer: Tensor) -> Tensor:
        return buffer.narrow(0, 0, min(self.rows, len(buffer)))

    def all_reduce(self, rows: Tensor) -> Tensor:
        if self.peers:
            self.peers.all_reduce(rows)  # not through `call`: a graph holds NCCL's kernels like any others
        return rows
