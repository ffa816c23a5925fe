"""Sparse and compressed attention in plain torch, a token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.layers import Attention, Compressor
from halimede.kernels.staging import download


def select_slots(ops: EagerOps, queries: Tensor, weights: Tensor | None, indexer: Attention) -> list[Tensor]:
    """For each token, the places in the cache of those that it sees."""
    chosen, stride = [], indexer.stride
    for row, (sequence, position) in enumerate(_tokens(ops)):
        slots = _slots(ops, indexer, sequence, range(stride - 1, position + 1, stride)) - indexer.lane
        if weights is not None:
            scores = weights[row].float() @ (queries[row].float() @ _keys(ops, indexer, slots).T).relu()
            slots = slots[scores.argsort(descending=True, stable=True)]
        chosen.append(slots[: indexer.top_k])
    return chosen


def attend_slots(ops: EagerOps, queries: Tensor, layer: Attention, selection: list[Tensor] | None) -> Tensor:
    results = []
    for row, (sequence, position) in enumerate(_tokens(ops)):
        parts = [_keys(ops, layer.distant or layer, selection[row])] if selection else []
        if layer.window:
            latest = range(max(position + 1 - layer.window, 0), position + 1)
            parts.append(_keys(ops, layer, _slots(ops, layer, sequence, latest)))
        keys = torch.cat(parts)
        scores = queries[row].float() @ keys.T * layer.scale
        scores = scores if layer.sinks is None else torch.cat([scores, layer.sinks[:, None]], dim=1)
        results.append(scores.softmax(dim=1)[:, : len(keys)] @ keys[:, -layer.latent :])
    return torch.stack(results).flatten(1).to(queries.dtype)


def compress(ops: EagerOps, layer: Compressor) -> Tensor:
    span, dim = layer.biases.shape
    out = layer.biases.new_zeros(ops.rows, dim)
    for row, (sequence, position) in enumerate(_tokens(ops)):
        if (position + 1) % layer.stride == 0:
            members = range(max(position + 1 - span, 0), position + 1)
            stored = _keys(ops, layer.inputs, _slots(ops, layer.inputs, sequence, members))
            places = torch.arange(span - len(members), span, device=out.device)
            values, logits = (
                half.unflatten(1, (-1, dim))[places - places[0], places // layer.stride] for half in stored.chunk(2, 1)
            )
            out[row] = (values * (logits + layer.biases[places]).softmax(dim=0)).sum(dim=0)
    return out


def _tokens(ops: EagerOps) -> Iterator[tuple[int, int]]:
    """Each row's sequence and position."""
    starts, lengths = (values.tolist() for values in download(ops.batch.starts, ops.batch.lengths)())
    for sequence in range(ops.context.sequences):
        count = starts[sequence + 1] - starts[sequence]
        yield from ((sequence, position) for position in range(lengths[sequence] - count, lengths[sequence]))


def _slots(ops: EagerOps, layer: Attention, sequence: int, positions: range) -> Tensor:
    size, places = ops.batch.block_size, torch.tensor(positions, dtype=torch.int64, device=ops.kernels.device)
    return ops.batch.table_of(layer)[sequence, places // size] * size + places % size


def _keys(ops: EagerOps, layer: Attention, slots: Tensor) -> Tensor:
    (values, scales), size = ops.cache_of(layer), ops.batch.block_size
    stored = values.view(torch.uint8)[slots // size, 0, slots % size, 0].view(values.dtype).float()
    return stored * (ops.cache_scales(layer)[0] if scales is None else scales[slots // size, 0, slots % size, 0])
