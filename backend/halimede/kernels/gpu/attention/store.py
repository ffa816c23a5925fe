"""One pass over a step's Q, K and V: normalise, rotate, and write K and V into the cache."""

# mypy: allow-untyped-defs
from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.rowwise import to_e4m3
from halimede.kernels.layers import Attention

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps


def store_kv(q: Tensor, qkv: Tensor, layer: Attention, angles: Tensor | None, ops: "GpuOps") -> None:
    """Fills `q`, which is [tokens, heads, dim]. A token whose slot is negative is padding, and is not stored."""
    group, q_norm, k_norm = layer.heads // layer.kv_heads, layer.q_norm, layer.k_norm
    batch, cache, (key_scale, value_scale) = ops.batch, ops.cache_of(layer), ops.cache_scales(layer)
    _store_kv[len(qkv), layer.kv_heads](
        q=q, qkv=qkv, angles=angles, slots=batch.slots_of(layer), **cache.arguments, gains=layer.gains,
        positions=batch.positions, q_weight=q_norm and q_norm.weight, k_weight=k_norm and k_norm.weight,
        key_scale=key_scale, value_scale=value_scale,
        eps=q_norm.eps if q_norm else 0.0, GROUP=group, KV_HEADS=layer.kv_heads, DIM=layer.head_dim,
        HALF=0 if angles is None else angles.shape[1] // 2, BLOCK=batch.block_size,
        ROWS=triton.next_power_of_2(group + 2), WIDTH=triton.next_power_of_2(layer.head_dim),
    )  # fmt: skip


def store_latent(q: Tensor, qk: Tensor, layer: Attention, angles: Tensor | None, ops: "GpuOps") -> None:
    """Like `store_kv`. There may be a hundred wide heads, so each has a program of its own."""
    batch, cache = ops.batch, ops.cache_of(layer)
    _store_latent[len(qk), layer.heads + 1](
        q=q, qk=qk, angles=angles, slots=batch.slots_of(layer), **cache.arguments, HEADS=layer.heads,
        DIM=layer.head_dim, HALF=0 if angles is None else angles.shape[1] // 2, BLOCK=batch.block_size,
        positions=batch.positions, lane=layer.lane, STRIDE=layer.stride,
        WIDTH=triton.next_power_of_2(layer.head_dim), key_scale=ops.cache_scales(layer)[0],
    )  # fmt: skip


@triton.jit
def _store_kv(
    q, qkv, angles, slots, cache, scales, block_stride, scale_stride, gains, positions, q_weight, k_weight, eps,
    key_scale, value_scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program has one token's KV head. Its rows are that head's queries, then its key, then its value."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    live = (rows < GROUP + 2) & (dims < DIM)
    heads = tl.where(rows < GROUP, head * GROUP + rows, rows * KV_HEADS + head)
    source = qkv + (token * (GROUP + 2) * KV_HEADS + heads) * DIM
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    rotated = (rows <= GROUP) & (dims < 2 * HALF)
    x = tl.load(source + dims, live, other=0.0).to(tl.float32)
    partner = tl.load(source + partners, rotated, other=0.0).to(tl.float32)

    if q_weight is not None:
        inverse = 1 / tl.sqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
        own = tl.where(rows < GROUP, tl.load(q_weight + dims, dims < DIM), tl.load(k_weight + dims, dims < DIM))
        its = tl.where(
            rows < GROUP, tl.load(q_weight + partners, dims < 2 * HALF), tl.load(k_weight + partners, dims < 2 * HALF)
        )
        x = tl.where(live & (rows <= GROUP), x * inverse * own, x)
        partner = partner * inverse * its
    if angles is not None:
        pair = angles + token * 2 * HALF + tl.minimum(dims, partners)
        cos = tl.load(pair, dims < 2 * HALF, other=0.0)
        sin = tl.load(pair + HALF, dims < 2 * HALF, other=0.0)
        x = tl.where(rotated, x * cos + partner * tl.where(dims < HALF, -sin, sin), x)
    if gains is not None:
        x = tl.where(rows < GROUP, x * tl.load(gains + tl.load(positions + token)), x)
    tl.store(q + (token * GROUP * KV_HEADS + heads) * DIM + dims, x.to(q.dtype.element_ty), live & (rows < GROUP))

    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    stored = (rows >= GROUP) & (rows < GROUP + 2)
    at = ((rows - GROUP) * BLOCK + slot % BLOCK) * KV_HEADS + head
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1)[:, None] / 127, 1e-30)
        tl.store(scales + slot // BLOCK * scale_stride + at, scale, stored)
        x = tl.floor(x / scale + 0.5)
    elif cache.dtype.element_ty == tl.float8e4nv:
        x = to_e4m3(x / tl.where(rows == GROUP, key_scale, value_scale))
    tl.store(cache + slot // BLOCK * block_stride + at * DIM + dims, x.to(cache.dtype.element_ty), stored & live)


@triton.jit(do_not_specialize=["lane"])
def _store_latent(
    q, qk, angles, slots, cache, scales, block_stride, scale_stride, key_scale, positions, lane, STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, WIDTH)
    source = qk + (token * (HEADS + 1) + head) * DIM
    x, slot = tl.load(source + dims, dims < DIM, other=0.0).to(tl.float32), tl.load(slots + token).to(tl.int64)
    if angles is not None:
        partners, rotated = tl.where(dims < HALF, dims + HALF, dims - HALF), dims < 2 * HALF
        pair = angles + token * 2 * HALF + tl.minimum(dims, partners)
        sin = tl.load(pair + HALF, rotated, other=0.0)
        x *= tl.load(pair, rotated, other=1.0)
        x += tl.load(source + partners, rotated, other=0.0).to(tl.float32) * tl.where(dims < HALF, -sin, sin)
    if STRIDE > 1:
        slot = tl.where((tl.load(positions + token) + 1) % STRIDE == 0, slot - lane, -1)
    if head < HEADS:
        tl.store(q + (token * HEADS + head) * DIM + dims, x.to(q.dtype.element_ty), dims < DIM)
    elif slot >= 0:
        if scales is not None:
            scale = tl.maximum(tl.max(tl.abs(x), 0) / 127, 1e-30)
            tl.store(scales + slot // BLOCK * scale_stride + slot % BLOCK, scale)
            x = tl.floor(x / scale + 0.5)
        if cache.dtype.element_ty == tl.float8e4nv:
            x = to_e4m3(x / key_scale).to(tl.float32)
        target = cache + slot // BLOCK * block_stride + slot % BLOCK * DIM
        tl.store(target + dims, x.to(cache.dtype.element_ty), dims < DIM)
