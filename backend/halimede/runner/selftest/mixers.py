"""The self-tests' layers in which tokens meet."""

import random
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from halimede.kernels.layers import BIAS_MARGIN, Attention, Compressor, DeltaRule, DeltaShape, Rope
from halimede.protocol.step import Chunk
from halimede.runner.selftest.harness import LONGEST, Harness

_MIXED = ((0, 37), (150, 1), (15, 2), (0, 1), (70, 19))  # each sequence's (cached, new) tokens


def delta_rule(harness: Harness, shape: DeltaShape, mamba: bool = False) -> Iterator[Tensor]:
    """Prompts that cross and fill pages, then drafts, of which one sequence keeps two and the other none."""
    k, state = harness.kernels, harness.kernels.batch.groups[-1]
    conv = k.constant(harness.random(shape.key_heads, shape.taps, shape.channels, scale=0.5))
    rates = k.constant(harness.random(shape.value_heads).abs() / 4)
    biases = k.constant(harness.random(shape.value_heads))
    layer = DeltaRule(shape, conv, rates, biases, harness.norm(shape.value_dim), k.layout.place_state(shape))
    if mamba:
        layer.norm, layer.skips = None, k.constant(harness.random(shape.value_heads))
        layer.conv_bias = k.constant(harness.random(shape.key_heads, shape.channels))
    size = state.width * state.pages
    cache = torch.full((2 * size, k.layout.block_bytes), 255, dtype=torch.uint8, device=k.device)
    free, before = random.Random(0).sample(range(2 * size), 2 * size), [0] * k.batch.groups[0].pages
    width = shape.key_heads * shape.channels + shape.value_heads * (shape.value_dim + 2)
    for now in (
        ((0, 15, 0), (0, 1, 0)),
        ((15, 3, 0), (1, 15, 0)),
        ((18, 4, 3), (16, 1, 0)),
        ((21, 1, 0), (17, 3, 2)),
        ((22, 2, 0), (18, 1, 0)),
    ):
        context = harness.writer.write_chunks(
            [Chunk(i, [0] * new, start, before + free[i::2], drafts=d) for i, (start, new, d) in enumerate(now)]
        )
        x, heads = harness.rows(context.tokens, width), shape.value_heads
        if mamba:  # its b equals its a
            x[:, -2 * heads : -heads] = x[:, -heads:]
        yield harness.ops(context, cache).delta_rule(x, layer)


def attention(
    harness: Harness,
    heads: tuple[int, int, int],
    shapes: tuple[tuple[int, int], ...] = _MIXED,
    window: int | None = None,
    rotated: float = 1,
    normed: bool = False,
    latent: int = 0,
    extras: bool = False,
    chunked: bool = False,
    biased: bool = False,
) -> Iterator[Tensor]:
    """A ragged step on shuffled blocks, then one more token each. What nothing has written is NaN.

    `extras` are sinks, gains, and an image in the first sequence.
    """
    k, size, dim = harness.kernels, harness.kernels.batch.block_size, heads[2]
    norms = (harness.norm(dim), harness.norm(dim)) if normed else (None, None)
    k.add_attention(Attention(*heads, 1.0))  # so that the layer under test does not start its block
    layer = k.add_attention(replace(Attention(*heads, 1.5 * dim**-0.5, window, *norms), latent=latent, chunked=chunked))
    layer.key_scale, layer.value_scale = 0.7, 1.5
    if biased:
        layer.distance_bias = k.constant(harness.random(layer.heads, 2 * (LONGEST + BIAS_MARGIN)))
    if extras:
        layer.ahead = k.integers()
        layer.sinks = k.constant(harness.random(layer.heads) + 2)
        layer.gains = k.constant(harness.random(LONGEST) / 8 + 1)
    needs = [(cached + new) // size + 1 for cached, new in shapes]
    free = random.Random(0).sample(range(sum(needs) + 1), sum(needs))
    tables = [[free.pop() for _ in range(count)] for count in needs]

    cache = torch.full((sum(needs) + 1, k.layout.block_bytes), 255, dtype=torch.uint8)
    values, scales = k.layout.views(cache, layer)
    for table, (cached, _) in zip(tables, shapes, strict=True):
        at = torch.tensor(table)[torch.arange(cached) // size], slice(None), torch.arange(cached) % size
        old = harness.random(cached, values.shape[1], layer.kv_heads, dim).float()
        if scales is not None:
            scales[at] = old.abs().amax(dim=-1, keepdim=True) / 127
        values[at] = (old if scales is None else (old / scales[at]).round()).to(values.dtype)
        cache[table[: max(cached + 1 - (window or LONGEST), 0) // size]] = 255
    cache = cache.to(k.device)

    turns = harness.random(LONGEST, int(dim * rotated) // 2, scale=2).float()
    axes = k.constant(torch.zeros(2 * turns.shape[1]), torch.int32)
    rope = Rope(k.constant(torch.cat([turns.cos(), turns.sin()], dim=1)), axes)
    width = (layer.heads + values.shape[1] * layer.kv_heads) * dim
    for now in (shapes, [(cached + new, 1) for cached, new in shapes]):
        chunks = [Chunk(i, [0] * new, cached, tables[i]) for i, (cached, new) in enumerate(now)]
        ops = harness.ops(harness.writer.write_chunks(chunks), cache)
        if layer.ahead is not None:
            layer.ahead[3:33] = k.constant(torch.arange(29, -1, -1) * (now is shapes), torch.int32)
        attended = ops.attention(harness.rows(ops.rows, width), layer, ops.rotary(rope) if rotated else None)
        yield attended.reshape(-1, layer.value_dim)


def sparse_attention(harness: Harness) -> Iterator[Tensor]:
    """Two sequences, before and after they outgrow the choice. Scores are whole numbers, so no rounding changes it."""
    k = harness.kernels
    indexer, layer = (k.add_attention(Attention(heads, 1, 32, 0.2, latent=32, top_k=12)) for heads in (3, 4))
    cache = torch.zeros(8, k.layout.block_bytes, dtype=torch.uint8, device=k.device)
    for now in (((0, 30), (0, 5)), ((30, 20), (5, 9)), ((50, 1), (14, 1))):
        chunks = [Chunk(i, [0] * new, start, [[5, 2, 7, 0], [3]][i]) for i, (start, new) in enumerate(now)]
        ops = harness.ops(harness.writer.write_chunks(chunks), cache)
        queries = ops.store_kv(harness.rows(ops.rows, 4 * 32).round(), indexer, None)
        ops.select_tokens(queries, harness.rows(ops.rows, 3).round(), indexer)
        yield ops.attention(harness.rows(ops.rows, 5 * 32), layer, None)


def compressed_attention(harness: Harness) -> Iterator[Tensor]:
    """A window, and a key for each run of four tokens that has ended, in the third lane of its place."""
    k = harness.kernels
    inputs = k.add_attention(Attention(0, 1, 128, 1.0, 20, latent=128))
    compressor = Compressor(inputs, 4, k.constant(harness.random(8, 32)))
    far = k.add_attention(Attention(0, 1, 32, 1.0, latent=32, top_k=16, stride=4, lane=2))
    layer = k.add_attention(Attention(4, 1, 32, 0.2, 20, latent=32, sinks=k.constant(harness.random(4)), distant=far))
    cache = torch.zeros(8, k.layout.block_bytes, dtype=torch.uint8, device=k.device)
    for now in (((0, 30), (0, 3)), ((30, 21), (3, 9)), ((51, 1), (12, 1))):
        chunks = [Chunk(i, [0] * new, start, [[5, 2, 7, 0], [3]][i]) for i, (start, new) in enumerate(now)]
        ops = harness.ops(harness.writer.write_chunks(chunks), cache)
        ops.store_kv(x := harness.rows(ops.rows, 128), inputs, None)
        yield (keys := ops.compress(x, compressor)).reshape(1, -1)  # since most rows are zero
        ops.select_tokens(ops.store_kv(keys, far, None), None, far)
        yield ops.attention(harness.rows(ops.rows, 5 * 32), layer, None)
