"""The gated delta rule: a convolution over all tokens at once, a scan for each panel of state, and the gated norm.

The plain scan takes tokens one by one, with its panel in registers, so its sums are the same however a sequence is cut.
Each sequence's prepared rows are preceded by REPLAY more, for the accepted drafts that its state has yet to see.
"""

# mypy: allow-untyped-defs
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels.gpu.attention.delta_chunks import scan_chunks
from halimede.kernels.gpu.attention.delta_state import piece, seen
from halimede.kernels.gpu.card import CardProperties
from halimede.kernels.gpu.choice import Candidate, DeltaCase, Size
from halimede.kernels.layers import PANEL, DeltaRule, DeltaShape

if TYPE_CHECKING:
    from halimede.kernels.gpu.ops import GpuOps

_CHUNKS = [(16, 32, 4), (16, 64, 8), (32, 16, 8), (32, 32, 8)]  # tokens, columns and warps. The longer ones spill
_FEW_TOKENS = 8  # beyond one for each sequence


class DeltaScan:
    """A candidate takes the operations, the shape, and the kernels' common arguments."""

    name = "delta"

    def candidates(self, case: DeltaCase, card: CardProperties, size: Size) -> list[Candidate]:
        found = [
            Candidate(f"chunks of {tokens}x{columns} warps={warps}", partial(_by_chunks, tokens, columns, warps))
            for tokens, columns, warps in _CHUNKS
            if size.prompt and not case.invariant
        ]
        return [*found, Candidate("token by token", _by_token)]


def _by_token(ops: "GpuOps", shape: DeltaShape, arguments: dict[str, Any]) -> None:
    grid = ops.context.sequences, shape.key_heads, shape.group * triton.cdiv(shape.value_dim, PANEL)
    _scan[grid](**arguments, DEPTH=triton.next_power_of_2(shape.key_dim), COLUMNS=PANEL, num_warps=1)


def _by_chunks(
    tokens: int, columns: int, warps: int, ops: "GpuOps", shape: DeltaShape, arguments: dict[str, Any]
) -> None:
    exact = ops.kernels.dtype == torch.float32 or ops.kernels.card.capability < 80
    scan_chunks[ops.context.sequences, shape.value_heads, triton.cdiv(shape.value_dim, columns)](
        **arguments, DEPTH=triton.next_power_of_2(max(shape.key_dim, 16)), PANEL=PANEL, COLUMNS=columns,
        LEVELS=tokens.bit_length() - 1, PRECISION="ieee" if exact else "tf32", num_warps=warps, num_stages=1,
    )  # fmt: skip


def delta_rule(ops: "GpuOps", x: Tensor, layer: DeltaRule) -> Tensor:
    """A sequence whose first slot is negative is padding, and changes nothing."""
    batch, sequences, cache = ops.batch, ops.context.sequences, ops.cache.view(torch.float32)
    s, group, wide = layer.shape, batch.groups[-1], triton.next_power_of_2
    row, out = s.channels + 2 * s.group, x.new_empty(len(x), s.value_heads * s.value_dim)
    mixed = x.new_empty(len(x) + sequences * group.replay, s.key_heads, row, dtype=torch.float32)
    results = torch.empty_like(out, dtype=torch.float32)
    common = dict(
        starts=batch.starts, lengths=batch.lengths, slots=batch.slots[0], cache=cache, tables=batch.block_tables[-1],
        places=layer.places, block_stride=cache.stride(0), TABLE_ROWS=group.width, PAGES=group.pages, SPAN=group.span,
        REPLAY=group.replay, RING=s.ring(group.replay), PIECES=layer.places.shape[1], HEADS=s.key_heads, GROUP=s.group,
        DK=s.key_dim, DV=s.value_dim,
    )  # fmt: skip
    _convolve[len(mixed), s.key_heads](
        mixed=mixed, x=x, conv=layer.conv, rates=layer.rates, biases=layer.biases, sequences=sequences, **common,
        conv_bias=layer.conv_bias, TAPS=s.taps, SEQUENCES=wide(len(batch.lengths)), WIDTH=wide(row),
    )  # fmt: skip
    invariant, norm = ops.kernels.precision.batch_invariant, layer.norm
    case = DeltaCase(DeltaScan.name, ops.kernels.dtype_name, invariant, s, group.span, mamba=layer.skips is not None)
    prompt = len(x) > sequences + _FEW_TOKENS
    arguments = dict(results=results, mixed=mixed, drafts=batch.drafts, skips=layer.skips, **common)
    ops.run(case, case.size_of(len(x), prompt), s, arguments)
    _remember[sequences, s.key_heads](x=x, drafts=batch.drafts, **common, TAPS=s.taps, WIDTH=wide(row))
    _gated_norm[len(x), s.value_heads](
        out=out, results=results, z=x[:, s.key_heads * s.channels :], weight=norm and norm.weight,
        eps=norm.eps if norm else 0.0, STRIDE=x.stride(0), HEADS=s.value_heads, DIM=s.value_dim,
        WIDTH=wide(s.value_dim),
    )  # fmt: skip
    return out


@triton.jit
def _token(
    x, cache, table, places, block_stride, head, position, start, PAGES: tl.constexpr, SPAN: tl.constexpr,
    RING: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """One key head's q, k, v, b and a: from `x`, which points at the row of `start`, or from the ring, or zeros."""
    CHANNELS: tl.constexpr = 2 * DK + GROUP * DV
    at = tl.arange(0, WIDTH)
    gate = tl.maximum(at - CHANNELS, 0)
    source = tl.where(at < CHANNELS + 2 * GROUP, position, -1)
    columns = tl.where(
        at < 2 * DK, (at // DK * HEADS + head) * DK + at % DK, (HEADS - 1) * 2 * DK + head * GROUP * DV + at
    )
    gates = 2 * HEADS * (DK + GROUP * DV) + (gate // GROUP * HEADS + head) * GROUP + gate % GROUP
    row = x + (position - start).to(tl.int64) * (2 * HEADS * (DK + GROUP * DV + GROUP))
    new = tl.load(row + tl.where(at < CHANNELS, columns, gates), source >= start, other=0.0)
    slot, page = tl.maximum(position, 0) % RING, tl.maximum(start - 1, 0) // SPAN
    ring = piece(cache, table, places, block_stride, 1 + slot, page, PAGES)
    return new.to(tl.float32) + tl.load(ring + at, (source >= 0) & (source < start), other=0.0)


@triton.jit(do_not_specialize=["sequences"])
def _convolve(
    mixed, x, conv, conv_bias, rates, biases, sequences, starts, lengths, slots, cache, tables, places, block_stride,
    TABLE_ROWS: tl.constexpr, PAGES: tl.constexpr, SPAN: tl.constexpr, REPLAY: tl.constexpr, RING: tl.constexpr,
    PIECES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, SEQUENCES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Leaves q, k and v as the scan takes them, then each value head's step size, then the log of its decay.

    Only Mamba-2 has a `conv_bias`.
    """
    CHANNELS: tl.constexpr = 2 * DK + GROUP * DV
    row, head = tl.program_id(0), tl.program_id(1)
    every = tl.arange(0, SEQUENCES)
    first_rows = tl.load(starts + every, every < sequences, other=0) + every * REPLAY
    sequence = tl.sum(((every < sequences) & (first_rows <= row)).to(tl.int32), 0) - 1
    first = tl.load(starts + sequence)
    start = tl.load(lengths + sequence) - (tl.load(starts + sequence + 1) - first)
    position = start + row - first - (sequence + 1) * REPLAY
    table, places = tables + sequence.to(tl.int64) * TABLE_ROWS * PAGES, places + head * PIECES * 2
    if position < seen(cache, table, places, block_stride, start, PAGES, SPAN, REPLAY):
        return
    x += first.to(tl.int64) * (2 * HEADS * (DK + GROUP * DV + GROUP))
    at = tl.arange(0, WIDTH)
    sums = tl.full([WIDTH], 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _token(
            x, cache, table, places, block_stride, head, position - (TAPS - 1) + tap, start, PAGES, SPAN, RING, HEADS,
            GROUP, DK, DV, WIDTH,
        )  # fmt: skip
        sums += inputs * tl.load(conv + (head * TAPS + tap) * CHANNELS + at, at < CHANNELS, other=0.0)
    if conv_bias is not None:
        sums += tl.load(conv_bias + head * CHANNELS + at, at < CHANNELS, other=0.0)
    sums /= 1 + tl.exp(-sums)
    if conv_bias is None:
        q_length = tl.sqrt((tl.sum(tl.where(at < DK, sums * sums, 0.0), 0) + 1e-6) * DK)
        k_length = tl.sqrt(tl.sum(tl.where((at >= DK) & (at < 2 * DK), sums * sums, 0.0), 0) + 1e-6)
        sums /= tl.where(at < DK, q_length, tl.where(at < 2 * DK, k_length, 1.0))

    own, gated = head * GROUP + tl.maximum(at - CHANNELS, 0) % GROUP, (at >= CHANNELS) & (at < CHANNELS + 2 * GROUP)
    time = inputs + tl.load(biases + own, gated, other=0.0)
    small = tl.exp(-tl.abs(time))  # softplus, with log(1 + small) as a series where 1 + small would round
    time = tl.maximum(time, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    steps = time if conv_bias is not None else 1 / (1 + tl.exp(-inputs))
    gates = tl.where(at >= CHANNELS + GROUP, -tl.load(rates + own, gated, other=0.0) * time, steps)
    target = mixed + (row.to(tl.int64) * HEADS + head) * (CHANNELS + 2 * GROUP)
    tl.store(target + at, tl.where(at < CHANNELS, sums, gates), at < CHANNELS + 2 * GROUP)


@triton.jit
def _scan(
    results, mixed, drafts, skips, starts, lengths, slots, cache, tables, places, block_stride,
    TABLE_ROWS: tl.constexpr, PAGES: tl.constexpr, SPAN: tl.constexpr, REPLAY: tl.constexpr, RING: tl.constexpr,
    PIECES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * DK + GROUP * DV
    PANELS: tl.constexpr = (DV + COLUMNS - 1) // COLUMNS
    sequence, head, panel = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, end = tl.load(starts + sequence), tl.load(lengths + sequence)
    start = end - (tl.load(starts + sequence + 1) - first)
    kept = tl.where(tl.load(drafts + sequence) > 0, start, end)
    real = tl.load(slots + first) >= 0
    table, places = tables + sequence.to(tl.int64) * TABLE_ROWS * PAGES, places + head * PIECES * 2
    own, rows, columns = panel // PANELS, tl.arange(0, DEPTH), panel % PANELS * COLUMNS + tl.arange(0, COLUMNS)
    cells, inside = rows[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :], (rows < DK)[:, None]
    source = piece(cache, table, places, block_stride, 1 + RING + panel, tl.maximum(start - 1, 0) // SPAN, PAGES)
    state = tl.load(source + cells, (rows < tl.where(start > 0, DK, 0))[:, None], other=0.0)
    for position in range(seen(cache, table, places, block_stride, start, PAGES, SPAN, REPLAY), end):
        token = (first + position - start).to(tl.int64)
        row = mixed + ((token + (sequence + 1) * REPLAY) * HEADS + head) * (CHANNELS + 2 * GROUP)
        q, k = tl.load(row + rows, rows < DK, other=0.0), tl.load(row + DK + rows, rows < DK, other=0.0)
        v = tl.load(row + 2 * DK + own * DV + columns, columns < DV, other=0.0)
        state *= tl.exp(tl.load(row + CHANNELS + GROUP + own))
        change = v - tl.sum(k[:, None] * state, 0) if skips is None else v
        state += k[:, None] * (change * tl.load(row + CHANNELS + own))[None, :]
        out = tl.sum(q[:, None] * state, 0)
        if skips is not None:
            out += v * tl.load(skips + head * GROUP + own)
        target = results + ((token * HEADS + head) * GROUP + own) * DV + columns
        tl.store(target, out, columns < tl.where(position >= start, DV, 0))
        if real & ((position + 1 == kept) | ((position + 1) % SPAN == 0)):
            tl.store(
                piece(cache, table, places, block_stride, 1 + RING + panel, position // SPAN, PAGES) + cells,
                state,
                inside,
            )


@triton.jit
def _remember(
    x, drafts, starts, lengths, slots, cache, tables, places, block_stride,
    TABLE_ROWS: tl.constexpr, PAGES: tl.constexpr, SPAN: tl.constexpr, REPLAY: tl.constexpr, RING: tl.constexpr,
    PIECES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    TAPS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Writes each page's header and ring. It goes backwards, since the first page may be the one that it reads."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(starts + sequence), tl.load(lengths + sequence)
    if tl.load(slots + first) < 0:
        return
    start = end - (tl.load(starts + sequence + 1) - first)
    kept = tl.where(tl.load(drafts + sequence) > 0, start, end)
    table, places = tables + sequence.to(tl.int64) * TABLE_ROWS * PAGES, places + head * PIECES * 2
    x += first.to(tl.int64) * (2 * HEADS * (DK + GROUP * DV + GROUP))
    at = tl.arange(0, WIDTH)
    for back in range((end - 1) // SPAN - start // SPAN + 1):
        page = (end - 1) // SPAN - back
        stop, oldest = tl.minimum((page + 1) * SPAN, end), tl.where(page * SPAN < start, start, start - (TAPS - 1))
        header = tl.minimum(stop, kept).to(tl.float32, bitcast=True)
        tl.store(piece(cache, table, places, block_stride, 0, page, PAGES), header)
        for position in range(tl.maximum(tl.maximum(stop - RING, oldest), 0), stop):
            inputs = _token(
                x, cache, table, places, block_stride, head, position, start, PAGES, SPAN, RING, HEADS, GROUP, DK, DV,
                WIDTH,
            )  # fmt: skip
            ring = piece(cache, table, places, block_stride, 1 + position % RING, page, PAGES)
            tl.store(ring + at, inputs, at < 2 * DK + GROUP * (DV + 2))


@triton.jit
def _gated_norm(
    out, results, z, weight, eps, STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
):
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    at = (token * HEADS + head) * DIM + dims
    row = tl.load(results + at, dims < DIM, other=0.0)
    gate = tl.load(z + token * STRIDE + head * DIM + dims, dims < DIM, other=0.0).to(tl.float32)
    if weight is not None:
        row *= tl.load(weight + dims, dims < DIM, other=0.0) / tl.sqrt(tl.sum(row * row, 0) / DIM + eps)
    tl.store(out + at, (row * gate / (1 + tl.exp(-gate))).to(out.dtype.element_ty), dims < DIM)
