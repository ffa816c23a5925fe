"""DeepSeek-V4's attention. A token sees a short window, and beyond it one compressed key for each run of tokens.

There is one KV head, whose keys are its values too, so the output is rotated back. With short runs, an indexer
chooses among the compressed keys.
"""

from dataclasses import dataclass

from halimede.kernels.layers import Attention, Compressor, GroupNorm, Norm, Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.deepseek import Bottleneck


@dataclass
class CompressedKeys:
    projection: Matrix
    compressor: Compressor
    norm: Norm
    rope: Rope  # at the position of a run's first token
    store: Attention

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        inputs = ops.linear(x, self.projection)
        ops.store_kv(inputs, self.compressor.inputs, None)
        keys, _ = ops.add_norm(ops.compress(inputs, self.compressor), None, self.norm)
        return ops.rotate_pairs(keys, ops.rotary(self.rope), 1)


@dataclass
class CompressedIndexer:
    queries: Matrix
    keys: CompressedKeys
    weights: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, query_latent: Rows, angles: Rows) -> None:
        core = self.keys.store
        queries = ops.rotate_pairs(ops.linear(query_latent, self.queries), angles, core.heads)
        queries = ops.store_kv(ops.concat(queries, self.keys(ops, x)), core, None)
        ops.select_tokens(queries, ops.linear(x, self.weights), core)


@dataclass
class CompressedAttention:
    query_latent: Bottleneck
    queries: Matrix
    query_norm: GroupNorm
    key: Bottleneck
    core: Attention
    grouped: Matrix  # a first, narrower output projection for each group of heads
    groups: int
    out: Matrix
    distant: CompressedKeys | None = None
    indexer: CompressedIndexer | None = None

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        assert angles is not None
        heads, latent = self.core.heads, self.query_latent(ops, x)
        if self.distant:
            no_queries = ops.store_kv(self.distant(ops, x), self.distant.store, None)
            if self.indexer:
                self.indexer(ops, x, latent, angles)
            else:
                ops.select_tokens(no_queries, None, self.distant.store)
        queries = ops.group_norm(ops.linear(latent, self.queries), self.query_norm)
        both = ops.rotate_pairs(ops.concat(queries, self.key(ops, x)), angles, heads + 1)
        attended = ops.rotate_pairs(ops.attention(both, self.core, None), angles, heads, backwards=True)
        return ops.linear_heads(attended, self.grouped, self.groups)
