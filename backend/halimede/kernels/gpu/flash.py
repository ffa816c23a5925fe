"""`--attn flash-attn`: FlashAttention's paged kernel, from its own package or else from torch. Neither has been run."""

import importlib.util
import inspect

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.backend import Precision
from halimede.kernels.eager.backend import EagerOps
from halimede.kernels.layers import Attention
from halimede.protocol.errors import LoadError

BLOCK_SIZE = 256  # FlashAttention 2 takes no smaller page


class FlashAttention(AttentionBackend[EagerOps, Tensor, Tensor]):
    name = "flash-attn"

    def __init__(self, block_size: int, precision: Precision) -> None:
        if block_size % BLOCK_SIZE:
            raise LoadError(f"attn: flash-attn needs block_size {BLOCK_SIZE} (got {block_size})")
        if precision.weights == torch.float32 or precision.cache != precision.weights:
            raise LoadError("attn: flash-attn needs dtype float16 or bfloat16, and the same kv_cache_dtype")
        self._own_package = importlib.util.find_spec("flash_attn") is not None
        if self._own_package:
            self._kernel = importlib.import_module("flash_attn").flash_attn_varlen_func
            return
        name = "torch.nn.attention.varlen"
        self._kernel = importlib.util.find_spec(name) and importlib.import_module(name).varlen_attn
        if not self._kernel or not {"block_table", "enable_gqa"} <= set(inspect.signature(self._kernel).parameters):
            raise LoadError("attn: flash-attn needs the package flash-attn, or a torch with paged varlen_attn (2.13)")

    def supports(self, layer: Attention) -> bool:
        return not (layer.latent or layer.ahead) and layer.sinks is None

    def plan(self, ops: EagerOps, layer: Attention) -> Tensor:
        """Where each sequence's keys would start, if they lay end to end."""
        return F.pad(ops.batch.lengths[: ops.context.sequences].cumsum(0, dtype=torch.int32), (1, 0))

    def run(self, ops: EagerOps, q: Tensor, layer: Attention, plan: Tensor) -> Tensor:
        batch, sequences, cache = ops.batch, ops.context.sequences, ops.cache_of(layer).values
        starts, tables = batch.starts[: sequences + 1], batch.table_of(layer)[:sequences]
        most_queries, most_keys = len(q) - sequences + 1, tables.shape[1] * batch.block_size  # a graph can keep these
        before = min(layer.window, most_keys) - 1 if layer.window else -1
        if self._own_package:
            return self._kernel(
                q=q, k=cache[:, 0], v=cache[:, 1], cu_seqlens_q=starts, cu_seqlens_k=plan, max_seqlen_q=most_queries,
                max_seqlen_k=most_keys, softmax_scale=layer.scale, causal=True,
                window_size=(before, 0 if layer.window else -1), block_table=tables,
            ).flatten(1)  # fmt: skip
        return self._kernel(
            query=q, key=cache[:, 0], value=cache[:, 1], cu_seq_q=starts, cu_seq_k=plan, max_q=most_queries,
            max_k=most_keys, scale=layer.scale, window_size=(before, 0), enable_gqa=True,
            seqused_k=batch.lengths[:sequences], block_table=tables,
        ).flatten(1)  # fmt: skip
