"""The kernels in plain torch: they run on any device, and they are the oracle for the other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels import sampling
from halimede.kernels.interface import Attention, Batch, Dense, Experts, Kernels, Matrix, Norm, Precision, Rope
from halimede.kernels.quantize import dequantize, quantize
from halimede.kernels.transfer import download, upload

_GATHERED = 1 << 16  # tokens of context that attention copies out of the cache at a time, if one sequence has no more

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


class _Group(NamedTuple):
    """Sequences that attend together, padded to the one with the most new tokens and to the longest."""

    tables: Tensor  # [sequences, blocks]
    unwritten: Tensor  # [sequences, 1, positions, 1]
    rows: Tensor  # [sequences, new tokens]; padding repeats the last
    live: Tensor  # the places in `rows`, flattened, that are not padding


class ReferenceKernels(Kernels):
    def __init__(self, batch: Batch, precision: Precision) -> None:
        super().__init__(batch, precision)
        self.device = batch.token_ids.device
        self.dtype = torch.float32 if self.device.type == "cpu" else precision.weights
        self._groups: list[_Group] = []  # of the current step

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

    def prepare_experts(self, experts: Sequence[Dense]) -> Matrix:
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
        return self.attend(q, layer).flatten(1)

    def attend(self, q: Tensor, layer: Attention) -> Tensor:
        """Attention over the cache alone, for queries of [tokens, heads, dim]."""
        self._groups = self._groups or _group_sequences(self.batch)
        out, (values, scales) = q.new_empty(q.shape), self.cache_views(layer)
        for tables, unwritten, rows, live in self._groups:
            kv = values[tables] if scales is None else values[tables] * scales[tables]
            kv = kv.to(self.dtype).permute(2, 0, 4, 1, 3, 5).flatten(3, 4)  # [K or V, sequence, head, position, dim]
            kv = kv.masked_fill(unwritten, 0)  # what lies there may be NaN
            # A KV head's query heads become more rows of one head, so that K and V are not copied for each.
            queries = q[rows].unflatten(2, (layer.kv_heads, -1)).transpose(1, 2)  # [sequence, head, row, query, dim]
            own, seen = self.batch.positions[rows][:, None, :, None, None], torch.arange(kv.shape[3], device=q.device)
            mask = (seen <= own) & (seen > own - min(layer.window or len(seen), len(seen)))
            mask = mask.expand(-1, -1, -1, queries.shape[3], -1).flatten(2, 3)
            attended = F.scaled_dot_product_attention(queries.flatten(2, 3), kv[0], kv[1], mask, scale=layer.scale)
            attended = attended.unflatten(2, queries.shape[2:4]).transpose(1, 2).reshape(-1, *q.shape[1:])
            out[rows.flatten()[live]] = attended[live]
        return out

    def _store(self, kv: Tensor, layer: Attention) -> None:
        values, scales = self.cache_views(layer)
        slots = self.batch.slots[: len(kv)]
        block, offset = slots // self.batch.block_size, slots % self.batch.block_size
        if scales is not None:
            scale = (kv.float().abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
            scales[block, :, offset], kv = scale, (kv / scale).round()
        values[block, :, offset] = kv.to(values.dtype)

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        shares, chosen = router_logits.float().softmax(dim=-1).topk(experts.top_k)
        if experts.normalize:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        counts = (chosen.view(-1, 1) == torch.arange(len(experts.up), device=x.device)).sum(dim=0).tolist()
        parts = zip(x[order // experts.top_k].split(counts), experts.up, experts.down, strict=True)
        y = x.new_empty(len(order), x.shape[1])
        y[order] = torch.cat([self.linear(self.linear(rows, up), down) for rows, up, down in parts if len(rows)])
        return (y.unflatten(0, shares.shape) * shares[..., None]).sum(dim=1).to(x.dtype)

    def pick(self, x: Tensor) -> Tensor:
        return x[self.batch.picks[: self.batch.num_picks]]

    def wrap(self, buffer: Tensor, picked: bool = False) -> Tensor:
        return buffer[: self.batch.num_picks if picked else self.batch.num_tokens]

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        function(*rows)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            self._groups = []
            return step()

        return replay

    def sample(self, logits: Tensor, choices: Sequence[sampling.Choice]) -> list[sampling.Chosen]:
        return sampling.sample(logits, choices)


def _group_sequences(batch: Batch) -> list[_Group]:
    """Sequences of about the same shape go together, so padding at most doubles the queries and the keys."""
    device, count = batch.starts.device, batch.num_sequences
    starts, lengths = map(np.array, download(batch.starts[: count + 1], batch.lengths[:count])())
    news, alike = np.diff(starts), dict[tuple[int, int], list[int]]()
    for sequence, (new, length) in enumerate(zip(news.tolist(), lengths.tolist(), strict=True)):
        alike.setdefault(((new - 1).bit_length(), max((length - 1).bit_length(), 7)), []).append(sequence)
    groups = []
    for (_, bits), members in alike.items():
        for part in np.array_split(members, min(-(-(len(members) << bits) // _GATHERED), len(members))):
            offsets, new = np.arange(news[part].max()), news[part, None]
            blocks, sequences = -(-int(lengths[part].max()) // batch.block_size), upload(part, device)
            unwritten = torch.arange(blocks * batch.block_size, device=device) >= batch.lengths[sequences, None]
            rows, live = starts[part, None] + np.minimum(offsets, new - 1), np.flatnonzero(offsets < new)
            tables = batch.block_tables[sequences, :blocks]
            groups.append(_Group(tables, unwritten[:, None, :, None], upload(rows, device), upload(live, device)))
    return groups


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
