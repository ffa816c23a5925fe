"""FlashAttention's paged kernel, from its own package and from torch. Neither has been run."""

import importlib.util
import inspect
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from halimede.kernels.gpu.choice import Candidate
from halimede.kernels.layers import Attention

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

BLOCK_SIZE = 256  # FlashAttention 2 takes no smaller page
_VARLEN = "torch.nn.attention.varlen"


def takes_heads(head_dim: int) -> bool:
    return head_dim <= 256 and head_dim % 8 == 0


def refusal(block_size: int, dtype: str, cache: str) -> str | None:
    """What these settings lack."""
    if block_size % BLOCK_SIZE:
        return f"block_size {BLOCK_SIZE} (got {block_size})"
    return "dtype float16 or bfloat16, and the same kv_cache_dtype" if dtype == "float32" or cache != dtype else None


def kernels() -> list[Candidate]:
    """Those that are installed."""
    found = [Candidate("flash_attn", _from_package)] if importlib.util.find_spec("flash_attn") else []
    if importlib.util.find_spec(_VARLEN):
        takes = inspect.signature(importlib.import_module(_VARLEN).varlen_attn).parameters
        if {"block_table", "enable_gqa", "num_splits"} <= takes.keys():
            found.append(Candidate("varlen_attn", _from_torch))
    return found


class _Inputs(NamedTuple):
    keys: Tensor
    values: Tensor
    starts: Tensor
    tables: Tensor
    most_queries: int  # these two are bounds, which a graph can keep
    most_keys: int
    window: int  # the keys before its own that a token sees, or -1


def _inputs(ops: "GpuOps", layer: Attention) -> _Inputs:
    batch, sequences, cache = ops.batch, ops.context.sequences, ops.cache_of(layer).values
    tables = batch.table_of(layer)[:sequences]
    longest = tables.shape[1] * batch.block_size
    window = min(layer.window, longest) - 1 if layer.window else -1
    return _Inputs(
        cache[:, 0], cache[:, 1], batch.starts[: sequences + 1], tables, ops.rows - sequences + 1, longest, window
    )


def _from_package(ops: "GpuOps", q: Tensor, layer: Attention) -> Tensor:
    given = _inputs(ops, layer)
    return importlib.import_module("flash_attn").flash_attn_varlen_func(
        q=q, k=given.keys, v=given.values, cu_seqlens_q=given.starts, cu_seqlens_k=ops.key_starts,
        max_seqlen_q=given.most_queries, max_seqlen_k=given.most_keys, softmax_scale=layer.scale, causal=True,
        window_size=(given.window, 0 if layer.window else -1), block_table=given.tables,
    ).flatten(1)  # fmt: skip


def _from_torch(ops: "GpuOps", q: Tensor, layer: Attention) -> Tensor:
    """Left to choose its own splits, it is reported to leave rows unwritten."""
    given = _inputs(ops, layer)
    return importlib.import_module(_VARLEN).varlen_attn(
        query=q, key=given.keys, value=given.values, cu_seq_q=given.starts, cu_seq_k=ops.key_starts,
        max_q=given.most_queries, max_k=given.most_keys, scale=layer.scale, window_size=(given.window, 0),
        enable_gqa=True, seqused_k=ops.batch.lengths[: len(given.tables)], block_table=given.tables, num_splits=1,
    ).flatten(1)  # fmt: skip
