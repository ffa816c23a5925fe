"""The delta rule for a chunk of tokens at a time, as matrix products (Yang et al., 2024).

With g the running sum of log decays, token i adds k_i u_i to the state, where
u_i + beta_i sum_{j<i} exp(g_i - g_j) (k_i . k_j) u_j = beta_i (v_i - exp(g_i) k_i S).
That is a triangular system. Its inverse is built from those of its diagonal blocks, which double in size.
For Mamba-2, u_i is just beta_i v_i.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

from halimede.kernels.gpu.attention.delta_state import piece, seen


@triton.jit
def _inverse(lower, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """Of the identity plus what `lower` has below its diagonal."""
    rows, columns = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows > columns) & (rows ^ columns == 1), -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def scan_chunks(
    results, mixed, drafts, skips, starts, lengths, slots, cache, tables, places, block_stride,
    TABLE_ROWS: tl.constexpr, PAGES: tl.constexpr, SPAN: tl.constexpr, REPLAY: tl.constexpr, RING: tl.constexpr,
    PIECES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
    DEPTH: tl.constexpr, PANEL: tl.constexpr, COLUMNS: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program has some columns of one value head's state. A chunk ends early wherever the state is to be stored."""
    CHANNELS: tl.constexpr = 2 * DK + GROUP * DV
    PANELS: tl.constexpr = (DV + PANEL - 1) // PANEL
    CHUNK: tl.constexpr = 1 << LEVELS
    sequence, head, own = tl.program_id(0), tl.program_id(1) // GROUP, tl.program_id(1) % GROUP
    first, end = tl.load(starts + sequence), tl.load(lengths + sequence)
    start = end - (tl.load(starts + sequence + 1) - first)
    kept, real = tl.where(tl.load(drafts + sequence) > 0, start, end), tl.load(slots + first) >= 0
    table, places = tables + sequence.to(tl.int64) * TABLE_ROWS * PAGES, places + head * PIECES * 2
    times, dims, columns = tl.arange(0, CHUNK), tl.arange(0, DEPTH), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    pieces = (1 + RING + own * PANELS + tl.minimum(columns // PANEL, PANELS - 1))[None, :]
    cells = dims[:, None] * PANEL + columns[None, :] % PANEL
    inside = (dims < DK)[:, None] & (columns < PANELS * PANEL)[None, :]
    source = piece(cache, table, places, block_stride, pieces, tl.maximum(start - 1, 0) // SPAN, PAGES)
    state = tl.load(source + cells, tl.where(start > 0, inside, False), other=0.0)
    begin = seen(cache, table, places, block_stride, start, PAGES, SPAN, REPLAY)
    while begin < end:
        stop = tl.minimum(tl.minimum(begin + CHUNK, (begin // SPAN + 1) * SPAN), tl.where(begin < kept, kept, end))
        tokens, live = (first + begin - start + times).to(tl.int64), begin + times < stop
        rows = mixed + ((tokens + (sequence + 1) * REPLAY) * HEADS + head) * (CHANNELS + 2 * GROUP)
        wide, narrow = live[:, None] & (dims < DK)[None, :], live[:, None] & (columns < DV)[None, :]
        k = tl.load(rows[:, None] + DK + dims[None, :], wide, other=0.0)
        v = tl.load(rows[:, None] + 2 * DK + own * DV + columns[None, :], narrow, other=0.0)
        beta = tl.load(rows + CHANNELS + own, live, other=0.0)[:, None]
        logs = tl.load(rows + CHANNELS + GROUP + own, live, other=0.0)
        # Each span is summed by itself: a difference of two long sums would lose the small ones.
        spans = tl.cumsum(tl.where(times[:, None] > times[None, :], logs[:, None], 0.0), 0)
        fades = tl.where(times[:, None] >= times[None, :], tl.exp(spans), 0.0)
        since = tl.exp(tl.cumsum(logs, 0))[:, None]
        if skips is None:
            inverse = _inverse(beta * fades * tl.dot(k, tl.trans(k), input_precision=PRECISION), LEVELS, PRECISION)
            known = since * tl.dot(k, state, input_precision=PRECISION)
            u = tl.dot(inverse, beta * (v - known), input_precision=PRECISION)
        else:
            u = beta * v
        q = tl.load(rows[:, None] + dims[None, :], wide, other=0.0)
        out = since * tl.dot(q, state, input_precision=PRECISION)
        out = tl.dot(fades * tl.dot(q, tl.trans(k), input_precision=PRECISION), u, out, input_precision=PRECISION)
        if skips is not None:
            out += v * tl.load(skips + head * GROUP + own)
        target = results + ((tokens[:, None] * HEADS + head) * GROUP + own) * DV + columns[None, :]
        tl.store(target, out, narrow & (begin + times >= start)[:, None])
        until = tl.sum(tl.where(times[:, None] == CHUNK - 1, fades, 0.0), 0)[:, None]
        state = tl.dot(tl.trans(k), until * u, state * tl.exp(tl.sum(logs, 0)), input_precision=PRECISION)
        if real & ((stop == kept) | (stop % SPAN == 0)):
            tl.store(
                piece(cache, table, places, block_stride, pieces, (stop - 1) // SPAN, PAGES) + cells, state, inside
            )
        begin = stop
