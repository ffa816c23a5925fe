"""The kernels in plain torch: they run on any device, and they are the oracle for the other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import sampling
from halimede.kernels.interface import Attention, Batch, Dense, Experts, Kernels, Norm, Precision, Rope
from halimede.kernels.quantize import dequantize, quantize

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@dataclass
class TorchMatrix(Dense):
    inputs: int = 0
    scales: Tensor | None = None  # if set, `weight` is int8 in groups

    def rows(self, index: Tensor | slice, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.weight[index].to(dtype)
        return dequantize(self.weight[index], self.scales[index], self.inputs, dtype)


class ReferenceKernels(Kernels):
    def __init__(self, batch: Batch, precision: Precision) -> None:
        super().__init__(batch, precision)
        self.device = batch.token_ids.device
        self.dtype = torch.float32 if self.device.type == "cpu" else precision.weights

    def layer_bytes(self, layer: Attention) -> int:
        cache = self.precision.cache
        head = layer.head_dim * cache.itemsize + (4 if cache == torch.int8 else 0)
        return 2 * self.batch.block_size * layer.kv_heads * head

    def cache_views(self, layer: Attention) -> tuple[Tensor, Tensor | None]:
        """A layer's [blocks, K or V, token, head, dim], and for int8 the scales of each token's head."""
        shape = (2, self.batch.block_size, layer.kv_heads)
        split = layer.offset + 2 * shape[1] * shape[2] * layer.head_dim * self.precision.cache.itemsize
        values = self.cache[:, layer.offset : split].view(self.precision.cache).unflatten(1, (*shape, -1))
        if self.precision.cache != torch.int8:
            return values, None
        scales = self.cache[:, split : layer.offset + self.layer_bytes(layer)]
        return values, scales.view(torch.float32).unflatten(1, (*shape, 1))

    def prepare(self, dense: Dense) -> TorchMatrix:
        weight, scales = dense.weight.to(self.device, self.precision.weights), None
        if self.precision.int8:
            weight, scales = quantize(weight)
        else:
            weight = weight.to(self.dtype, copy=True).contiguous()
        self.weight_bytes += weight.nbytes + (0 if scales is None else scales.nbytes)
        bias = None if dense.bias is None else self.constant(dense.bias, self.dtype)
        return TorchMatrix(weight, bias, dense.activation, dense.gated, dense.scale, dense.weight.shape[1], scales)

    def prepare_experts(self, experts: Sequence[Dense]) -> list[TorchMatrix]:
        return [self.prepare(expert) for expert in experts]

    def embed(self, table: TorchMatrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Tensor:
        rows = ids[: self.batch.num_tokens] - first
        inside = rows.clamp(0, len(table.weight) - 1)
        return torch.where((rows == inside)[:, None], table.rows(inside, self.dtype) * scale, 0)

    def linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        y = F.linear(x, matrix.rows(slice(None), self.dtype), matrix.bias)
        activate = ACTIVATIONS[matrix.activation]
        y = activate(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :] if matrix.gated else activate(y)
        return y if matrix.scale == 1 else y * matrix.scale

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _normalize(total, norm), total

    def rotary(self, rope: Rope) -> Tensor:
        positions = self.batch.rope_positions[:, : self.batch.num_tokens]
        return rope.table.gather(0, positions[rope.axes].T.long())

    def attention(self, qkv: Tensor, layer: Attention, angles: Tensor | None) -> Tensor:
        q, k, v = qkv.unflatten(1, (-1, layer.head_dim)).split([layer.heads, layer.kv_heads, layer.kv_heads], dim=1)
        q, k = _rotate(_normalize(q, layer.q_norm), angles), _rotate(_normalize(k, layer.k_norm), angles)
        self._store(torch.stack([k, v], dim=1), layer)
        # Sequences with about as many new tokens go through together, so padding at most doubles the queries.
        starts = self.batch.starts[: self.batch.num_sequences + 1].tolist()
        groups: dict[int, list[int]] = {}
        for sequence in range(self.batch.num_sequences):
            groups.setdefault((starts[sequence + 1] - starts[sequence]).bit_length(), []).append(sequence)
        out = torch.empty_like(q)
        for group in groups.values():
            self._attend(q, out, layer, torch.tensor(group, device=self.device))
        return out.flatten(1)

    def _store(self, kv: Tensor, layer: Attention) -> None:
        values, scales = self.cache_views(layer)
        slots = self.batch.slots[: len(kv)]
        block, offset = slots // self.batch.block_size, slots % self.batch.block_size
        if scales is not None:
            scale = (kv.float().abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
            scales[block, :, offset], kv = scale, (kv / scale).round()
        values[block, :, offset] = kv.to(values.dtype)

    def _attend(self, q: Tensor, out: Tensor, layer: Attention, sequences: Tensor) -> None:
        batch, (values, scales) = self.batch, self.cache_views(layer)
        start, end, length = batch.starts[sequences], batch.starts[sequences + 1], batch.lengths[sequences]
        rows = start[:, None] + torch.arange(int((end - start).max()), device=self.device)
        live, rows = rows < end[:, None], torch.minimum(rows, end[:, None] - 1)
        tables = batch.block_tables[sequences, : -(-int(length.max()) // batch.block_size)]
        kv = values[tables] if scales is None else values[tables] * scales[tables]
        kv = kv.to(self.dtype).permute(2, 0, 4, 1, 3, 5).flatten(3, 4)  # [K or V, sequence, head, position, dim]
        seen = torch.arange(kv.shape[3], device=self.device)
        kv = kv.masked_fill((seen >= length[:, None])[:, None, :, None], 0)  # what lies there may be NaN
        distance = batch.positions[rows][:, None, :, None] - seen
        mask = (distance >= 0) & (distance < (layer.window or kv.shape[3]))
        attended = F.scaled_dot_product_attention(
            q[rows].transpose(1, 2), kv[0], kv[1], mask, scale=layer.scale, enable_gqa=True
        )
        out[rows[live]] = attended.transpose(1, 2)[live]

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        shares, chosen = router_logits.float().softmax(dim=-1).topk(experts.top_k)
        if experts.normalize:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, place = torch.where(chosen == expert)
            y = self.linear(self.linear(x[rows], experts.up[expert]), experts.down[expert])
            out.index_add_(0, rows, (y * shares[rows, place, None]).to(x.dtype))
        return out

    def pick(self, x: Tensor) -> Tensor:
        return x[self.batch.picks[: self.batch.num_picks]]

    def wrap(self, buffer: Tensor, picked: bool = False) -> Tensor:
        return buffer[: self.batch.num_picks if picked else self.batch.num_tokens]

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        function(*rows)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def sample(self, logits: Tensor, choices: Sequence[sampling.Choice]) -> list[sampling.Chosen]:
        return sampling.sample(logits, choices)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)
    return F.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps).to(x.dtype)


def _rotate(x: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return x
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = x[..., : angles.shape[1]].chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, x[..., angles.shape[1] :]], dim=-1).to(x.dtype)
