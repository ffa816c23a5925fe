"""A whole `AttentionBackend` for the gpu back end: plain torch, a sequence at a time."""

import torch

from halimede.kernels.attention import AttentionBackend


class LoopAttention(AttentionBackend):
    name = "loop"

    def supports(self, layer):
        return layer.kind == "attention" and layer.window is None

    def plan(self, ops, layer):
        count = ops.context.sequences
        return ops.batch.starts[: count + 1].diff().tolist(), ops.batch.lengths[:count].tolist()

    def run(self, ops, queries, layer, plan):
        (counts, lengths), cache, outputs = plan, ops.cache_of(layer).values, []
        for own, length, table in zip(queries.split(counts), lengths, ops.batch.table_of(layer), strict=False):
            pages = cache[table[: -(-length // ops.batch.block_size)]].transpose(0, 1).flatten(1, 2)[:, :length]
            keys, values = pages.repeat_interleave(layer.heads // layer.kv_heads, dim=2)
            future = torch.ones(len(own), length, dtype=torch.bool, device=own.device).triu(length - len(own) + 1)
            scores = torch.einsum("qhd,khd->hqk", own, keys).masked_fill(future, -torch.inf) * layer.scale
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs)
