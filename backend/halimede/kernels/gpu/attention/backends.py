"""The attention backends of a device: one that has several candidates, and FlashAttention alone."""

from functools import partial
from typing import TYPE_CHECKING

import torch
import triton
from torch import Tensor

from halimede.kernels.attention import AttentionBackend
from halimede.kernels.backend import Precision
from halimede.kernels.gpu.attention import flash, paged
from halimede.kernels.gpu.attention.paged import AttentionTile, padded
from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import AttentionCase, Candidate, Size
from halimede.kernels.layers import Attention
from halimede.kernels.weights.formats import dtype_name
from halimede.protocol.errors import LoadError

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

# Rows, keys, warps and stages.
_DECODE_TILES = [(16, 64, 4, 3), (16, 128, 4, 3), (64, 64, 4, 3), (16, 32, 4, 4), (16, 32, 4, 2), (16, 16, 4, 2)]
_LATENT_TILES = [(32, 64, 8, 2), (64, 64, 8, 2), (16, 64, 8, 2), (32, 32, 8, 3), (16, 32, 4, 2), (16, 16, 4, 2)]
_PROMPT_TILES = [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3), (128, 32, 8, 3), (64, 32, 4, 3), (64, 32, 4, 2)]
_MOST_TILES = 4
_PARTIAL_BYTES = 128 << 20


class TunedAttention(AttentionBackend["GpuOps", Tensor, None]):
    """A candidate takes the operations, the queries and the layer."""

    name = "attention"

    def supports(self, layer: Attention) -> bool:
        return True

    def plan(self, ops: "GpuOps", layer: Attention) -> None:
        """The kernels find their work on the device."""

    def run(self, ops: "GpuOps", queries: Tensor, layer: Attention, plan: None) -> Tensor:
        batch, context = ops.batch, ops.context
        case = AttentionCase(
            self.name, ops.kernels.dtype_name, ops.kernels.precision.batch_invariant, layer.heads, layer.kv_heads,
            layer.head_dim, cache=dtype_name(ops.kernels.precision.cache), block_size=batch.block_size,
            longest=triton.next_power_of_2(batch.groups[0].pages * batch.block_size), latent=layer.latent,
            window=layer.window or 0, sinks=layer.sinks is not None, ahead=layer.ahead is not None,
            chunked=layer.chunked, reach=0 if layer.distance_bias is None else layer.distance_bias.shape[1] // 2,
        )  # fmt: skip
        return ops.run(case, case.size_of(context.tokens, context.tokens > context.sequences), queries, layer)

    def candidates(self, case: AttentionCase, card: CardProperties, size: Size) -> list[Candidate]:
        width = padded(case.latent or case.head_dim)
        shapes = _LATENT_TILES if case.latent else _PROMPT_TILES if size.prompt else _DECODE_TILES
        tiles = [tile for shape in shapes if _fits(tile := AttentionTile(*shape), case, card, size)][:_MOST_TILES]
        if case.invariant:  # the keys at a time decide the order of sums, so try those that all sizes have first
            tiles.sort(key=lambda tile: tile.keys != 64)
        segments = triton.cdiv(case.longest, paged.SEGMENT) if case.invariant else 1
        if size.rows <= 128 and size.rows * case.heads * segments * width * 4 <= _PARTIAL_BYTES:
            split = [tile._replace(split=True) for tile in tiles]
            tiles = [*tiles[:1], *split, *tiles[1:]] if size.prompt else [*split, *tiles[:1]]
        tiles.append(AttentionTile(16, 32 if width <= 128 else 16, 4, 1))
        ours = [Candidate(str(tile), partial(paged.attend, tile)) for tile in tiles]
        plain = not (case.latent or case.sinks or case.ahead or case.chunked or case.reach or case.invariant)
        plain = plain and flash.takes_heads(case.head_dim)
        if plain and card.capability >= 80 and not flash.refusal(case.block_size, case.dtype, case.cache):
            return [*flash.kernels(), *ours]
        return ours


def _fits(tile: AttentionTile, case: AttentionCase, card: CardProperties, size: Size) -> bool:
    width, itemsize = padded(case.latent or case.head_dim), getattr(torch, case.dtype).itemsize
    key_bytes = max(itemsize, getattr(torch, case.cache).itemsize) * (case.head_dim if case.latent else 2 * width)
    all_stages = card.capability >= 90 or not card.capability or (case.latent and size.prompt)
    buffers = tile.stages if all_stages else tile.stages - 1
    shared = buffers * tile.keys * key_bytes + tile.rows * (padded(case.head_dim) + tile.keys) * itemsize
    if case.latent:
        shared -= tile.rows * (padded(case.head_dim) - case.head_dim) * itemsize
    sums = 2 if case.invariant else 1
    registers = tile.rows * (sums * width + tile.keys) // (32 * tile.warps)
    wasteful = not size.prompt and tile.rows > max(padded(case.heads // case.kv_heads), 64 * case.invariant)
    return shared <= card.shared_bytes + tile.rows * tile.keys * itemsize and registers <= 160 and not wasteful


class FlashAttention(AttentionBackend["GpuOps", Tensor, None]):
    name = "flash-attn"

    def __init__(self, block_size: int, precision: Precision) -> None:
        names = (dtype_name(dtype) for dtype in (precision.weights, precision.cache))
        if cause := flash.refusal(block_size, *names):
            raise LoadError(f"attn: flash-attn needs {cause}")
        if not (kernels := flash.kernels()):
            raise LoadError("attn: flash-attn needs the package flash-attn, or a torch with paged varlen_attn (2.13)")
        self._kernel = kernels[0].run

    def supports(self, layer: Attention) -> bool:
        return layer.kind == "attention" and flash.takes_heads(layer.head_dim)

    def plan(self, ops: "GpuOps", layer: Attention) -> None:
        """`GpuOps.key_starts` is all that it needs."""

    def run(self, ops: "GpuOps", queries: Tensor, layer: Attention, plan: None) -> Tensor:
        return self._kernel(ops, queries, layer)
