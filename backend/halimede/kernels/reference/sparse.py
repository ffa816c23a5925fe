"""Sparse attention in plain torch, a token at a time."""

import torch
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.layers import Attention
from halimede.kernels.staging import download


def select_slots(ops: EagerOps, queries: Tensor, weights: Tensor, indexer: Attention) -> list[Tensor]:
    """For each token, the places in the cache of those that it sees."""
    batch, size, chosen = ops.batch, ops.batch.block_size, []
    starts, lengths = (values.tolist() for values in download(batch.starts, batch.lengths)())
    for sequence in range(ops.context.sequences):
        positions = torch.arange(lengths[sequence], device=queries.device)
        slots = batch.table_of(indexer)[sequence, positions // size] * size + positions % size
        keys, end = _keys(ops, indexer, slots), starts[sequence + 1]
        for row in range(starts[sequence], end):
            scores = weights[row].float() @ (queries[row].float() @ keys[: len(keys) - (end - 1 - row)].T).relu()
            chosen.append(slots[scores.argsort(descending=True, stable=True)[: indexer.top_k]])
    return chosen


def attend_slots(ops: EagerOps, queries: Tensor, layer: Attention, selection: list[Tensor]) -> Tensor:
    results = []
    for heads, slots in zip(queries.float(), selection, strict=True):
        keys = _keys(ops, layer, slots)
        results.append((heads @ keys.T * layer.scale).softmax(dim=1) @ keys[:, -layer.latent :])
    return torch.stack(results).flatten(1).to(queries.dtype)


def _keys(ops: EagerOps, layer: Attention, slots: Tensor) -> Tensor:
    (values, scales), size = ops.cache_of(layer), ops.batch.block_size
    stored = values.view(torch.uint8)[slots // size, 0, slots % size, 0].view(values.dtype).float()
    return stored * (ops.cache_scales(layer)[0] if scales is None else scales[slots // size, 0, slots % size, 0])
