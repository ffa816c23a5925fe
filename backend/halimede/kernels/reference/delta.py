"""The gated delta rule in plain torch, a sequence and a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.batch import Batch
from halimede.kernels.layers import PANEL, DeltaRule
from halimede.kernels.staging import download


class _Pages:
    """Where one layer's pieces lie in a sequence's pages, as indices into the whole cache."""

    def __init__(self, layer: DeltaRule, batch: Batch, sequence: int, block_floats: int) -> None:
        self._shape, self._group, self._block_floats = layer.shape, batch.groups[-1], block_floats
        self._places, self._table = layer.places.long(), batch.block_tables[-1][sequence].long()
        self.ring = layer.shape.ring(self._group.replay)

    def header(self, position: int) -> Tensor:
        """[key heads], in the page of this position, as are those below."""
        return self._starts(position)[:, 0]

    def inputs(self, position: int, of: Tensor) -> Tensor:
        """[len(of), key heads, a ring's row]: those of the positions `of`."""
        row = torch.arange(self._shape.channels + 2 * self._shape.group, device=of.device)
        return self._starts(position)[:, 1 + of % self.ring].T[..., None] + row

    def state(self, position: int) -> Tensor:
        """[value heads, key_dim, value_dim]"""
        s, panels = self._shape, self._starts(position)[:, 1 + self.ring :]
        rows, columns = (torch.arange(size, device=panels.device) for size in (s.key_dim, s.value_dim))
        return panels.reshape(s.value_heads, 1, -1)[..., columns // PANEL] + rows[:, None] * PANEL + columns % PANEL

    def _starts(self, position: int) -> Tensor:
        rows, offsets = self._places.unbind(dim=-1)
        return self._table[rows, position // self._group.span] * self._block_floats + offsets


def delta_rule(x: Tensor, layer: DeltaRule, batch: Batch, sequences: int, cache: Tensor) -> Tensor:
    """`cache` is [blocks, float32s]."""
    s = layer.shape
    keys, values = s.key_heads * s.key_dim, s.value_heads * s.value_dim
    q, k, v, z, b, a = x.float().split([keys, keys, values, values, s.value_heads, s.value_heads], dim=1)
    inputs = torch.cat([part.unflatten(1, (s.key_heads, -1)) for part in (q, k, v, b, a)], dim=-1)
    starts, lengths, drafts = (v.tolist() for v in download(batch.starts, batch.lengths, batch.drafts)())
    outputs = []
    for i in range(sequences):
        own, pages = inputs[starts[i] : starts[i + 1]], _Pages(layer, batch, i, cache.shape[1])
        outputs += _run(own, lengths[i], drafts[i], layer, batch, pages, cache.view(-1))
    results = torch.stack(outputs)
    if layer.norm:
        results = F.rms_norm(results, (s.value_dim,), layer.norm.weight, layer.norm.eps)
    return (results.flatten(1) * F.silu(z)).to(x.dtype)


def _run(
    inputs: Tensor, end: int, drafts: int, layer: DeltaRule, batch: Batch, pages: _Pages, cache: Tensor
) -> list[Tensor]:
    s, group, start = layer.shape, batch.groups[-1], end - len(inputs)
    seen, state = 0, inputs.new_zeros(s.value_heads, s.key_dim, s.value_dim)
    if start:
        (header,) = download(cache.view(torch.int32)[pages.header(start - 1)])()
        seen, state = min(max(int(header[0]), start - group.replay, 0), start), cache[pages.state(start - 1)]
    first = seen - (s.taps - 1)
    earlier = torch.arange(first, start, device=inputs.device)
    old = cache[pages.inputs(max(start - 1, 0), earlier)]
    inputs = torch.cat([torch.where(earlier[:, None, None] >= 0, old, 0), inputs])

    mixed = (inputs[..., : s.channels].unfold(0, s.taps, 1) * layer.conv.transpose(1, 2)).sum(dim=-1)
    mixed = F.silu(mixed if layer.conv_bias is None else mixed + layer.conv_bias)
    q, k, v = mixed.split([s.key_dim, s.key_dim, s.group * s.value_dim], dim=-1)
    if layer.skips is None:
        q, k = _unit(q) * s.key_dim**-0.5, _unit(k)
    q, k = (each.repeat_interleave(s.group, dim=1)[..., None] for each in (q, k))
    b, a = (each.flatten(1) for each in inputs[s.taps - 1 :, :, s.channels :].chunk(2, dim=-1))
    v, steps = v.reshape(len(v), -1, s.value_dim), F.softplus(a + layer.biases)

    outputs, kept = [], start if drafts else end
    for row, position in enumerate(range(seen, end)):
        state = state * torch.exp(-layer.rates * steps[row])[:, None, None]
        if layer.skips is None:
            state = state + k[row] * ((v[row] - (k[row] * state).sum(dim=1)) * b[row, :, None].sigmoid())[:, None]
            outputs.append((q[row] * state).sum(dim=1))
        else:
            state = state + k[row] * (v[row] * steps[row, :, None])[:, None]
            outputs.append((q[row] * state).sum(dim=1) + layer.skips[:, None] * v[row])
        if position + 1 == kept or (position + 1) % group.span == 0:
            cache[pages.state(position)] = state
        if position + 1 == end or (position + 1) % group.span == 0:
            cache.view(torch.int32)[pages.header(position)] = min(position + 1, kept)
            latest = torch.arange(max(position + 1 - pages.ring, first), position + 1, device=inputs.device)
            cache[pages.inputs(position, latest)] = inputs[latest - first]
    return outputs[start - seen :]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + 1e-6)
