"""Attention with torch's own SDPA. It reads the batch's shape back from the device, so no graph can hold it."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.batch import Batch
from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.layers import Attention
from halimede.kernels.staging import download, upload

_GATHERED = 1 << 16  # tokens of context that attention copies out of the cache at a time, if one sequence has no more


class _Group(NamedTuple):
    """Sequences that attend together, padded to the one with the most new tokens and to the longest."""

    sequences: Tensor
    blocks: int  # of the longest
    rows: Tensor  # [sequences, new tokens]; padding repeats the last
    live: Tensor  # the places in `rows`, flattened, that are not padding


class TorchAttention(AttentionBackend[EagerOps, Tensor, list[_Group]]):
    name = "torch"

    def supports(self, layer: Attention) -> bool:
        return True

    def plan(self, ops: EagerOps, layer: Attention) -> list[_Group]:
        return _group_sequences(ops.batch, ops.context.sequences)

    def run(self, ops: EagerOps, q: Tensor, layer: Attention, plan: list[_Group]) -> Tensor:
        batch, (values, scales) = ops.batch, ops.cache_of(layer)
        out, (key_scale, value_scale) = q.new_empty(*q.shape[:2], layer.value_dim), ops.cache_scales(layer)
        for sequences, blocks, rows, live in plan:
            tables = batch.table_of(layer)[sequences, :blocks]
            kv = values[tables] if scales is None else values[tables] * scales[tables]
            kv = kv.to(q.dtype).permute(2, 0, 4, 1, 3, 5).flatten(3, 4)  # [K or V, sequence, head, position, dim]
            own, seen = batch.positions[rows][..., None], torch.arange(kv.shape[3], device=q.device)
            window = min(layer.window or len(seen), len(seen))
            first = own // window * window if layer.chunked else own - window + 1
            mask = (seen >= first) & (seen <= (own if layer.ahead is None else own + layer.ahead[rows][..., None]))
            kv = kv.masked_fill(~mask.any(dim=1)[:, None, :, None], 0)  # what no query sees may be NaN
            # A KV head's query heads become more rows of one head, so that K and V are not copied for each.
            queries = q[rows].unflatten(2, (layer.kv_heads, -1)).transpose(1, 2)  # [sequence, head, row, query, dim]
            mask = mask[:, None, :, None].expand(-1, -1, -1, queries.shape[3], -1)
            if (table := layer.distance_bias) is not None:
                by_distance = table[:, seen - own + table.shape[1] // 2].unflatten(0, (layer.kv_heads, -1))
                mask = torch.where(mask, by_distance.permute(2, 0, 3, 1, 4), -torch.inf).to(q.dtype)
            elif layer.sinks is not None:  # as one more key and value, of zeros
                sinks = layer.sinks.view(-1, 1, queries.shape[3], 1).expand(*queries.shape[:4], 1)
                biases = torch.where(mask, 0, -torch.inf).expand(*queries.shape[:4], -1)
                kv, mask = F.pad(kv, (0, 0, 0, 1)), torch.cat([biases, sinks], dim=-1).to(q.dtype)
            attended = F.scaled_dot_product_attention(
                queries.flatten(2, 3),
                kv[0],
                kv[-1][..., -layer.value_dim :],
                mask.flatten(2, 3),
                scale=layer.scale * key_scale,
            )
            attended = attended.unflatten(2, queries.shape[2:4]).transpose(1, 2).reshape(-1, *out.shape[1:])
            out[rows.flatten()[live]] = attended[live]
        return out.flatten(1) if value_scale == 1 else out.flatten(1) * value_scale


def _group_sequences(batch: Batch, count: int) -> list[_Group]:
    """Sequences of about the same shape go together, so padding at most doubles the queries and the keys."""
    device = batch.starts.device
    starts, lengths = download(batch.starts[: count + 1], batch.lengths[:count])()
    news, alike = np.diff(starts), dict[tuple[int, int], list[int]]()
    for sequence, (new, length) in enumerate(zip(news.tolist(), lengths.tolist(), strict=True)):
        alike.setdefault(((new - 1).bit_length(), max((length - 1).bit_length(), 7)), []).append(sequence)
    groups = []
    for (_, bits), members in alike.items():
        for part in np.array_split(members, min(-(-(len(members) << bits) // _GATHERED), len(members))):
            offsets, new = np.arange(news[part].max()), news[part, None]
            blocks, sequences = -(-int(lengths[part].max()) // batch.block_size), upload(part, device)
            rows, live = starts[part, None] + np.minimum(offsets, new - 1), np.flatnonzero(offsets < new)
            groups.append(_Group(sequences, blocks, upload(rows, device), upload(live, device)))
    return groups
