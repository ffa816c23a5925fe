"""`--attn flash-attn`: FlashAttention's paged kernel, from its own package or else from torch. Neither has been run."""

import importlib.util
import inspect

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.interface import Attention, Batch, Precision
from halimede.protocol.errors import LoadError

BLOCK_SIZE = 256  # FlashAttention 2 takes no smaller page


class FlashAttention:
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

    def check(self, layer: Attention) -> None:
        if layer.latent or layer.ahead or layer.sinks is not None:
            kind = (
                "latent attention" if layer.latent else "attention within images" if layer.ahead else "attention sinks"
            )
            raise LoadError(f"attn: flash-attn has no kernel for this model's {kind}; leave attn out")

    def __call__(self, q: Tensor, layer: Attention, batch: Batch, cache: Tensor, scales: Tensor | None) -> Tensor:
        sequences = batch.num_sequences
        lengths, tables = batch.lengths[:sequences], batch.table_of(layer)[:sequences]
        starts = batch.starts[: sequences + 1], F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        longest = len(q) - sequences + 1, tables.shape[1] * batch.block_size  # bounds, which a graph can keep
        arguments = (q, cache[:, 0], cache[:, 1], *starts, *longest)
        before = min(layer.window, longest[1]) - 1 if layer.window else -1
        if self._own_package:
            window = (before, 0 if layer.window else -1)
            return self._kernel(
                *arguments, softmax_scale=layer.scale, causal=True, window_size=window, block_table=tables
            )
        return self._kernel(
            *arguments,
            scale=layer.scale,
            window_size=(before, 0),
            enable_gqa=True,
            seqused_k=lengths,
            block_table=tables,
        )
