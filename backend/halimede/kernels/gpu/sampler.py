"""Draws a token from each row of scores with no sort. Many programs share a row, and it is read at most three times.

A token's distance is how far its score lies below the best, over the temperature. Its weight is exp(-distance).

1. Each chunk of the row gives its best score, which is all that a greedy row needs.
2. Each chunk counts and weighs its tokens within each of a few distances.
3. Tokens within the least of those distances that the row's cuts cannot pass are listed, in order.
4. One program finds the exact cuts in that list by a radix selection, and draws. With no cut it reads one chunk.
"""

# mypy: allow-untyped-defs
import torch
import triton
import triton.language as tl
from torch import Tensor

from halimede.kernels import sampling as s
from halimede.kernels.eager.sampler import Controls, TorchSampler

_TOP, _TOP_K, _GREEN, _INVERSE, _TOP_P, _MIN_P, _TYPICAL_P, _UNIFORM, _WIDTH = map(
    tl.constexpr, (s.TOP, s.TOP_K, s.GREEN, s.INVERSE, s.TOP_P, s.MIN_P, s.TYPICAL_P, s.UNIFORM, s.WIDTH)
)
_NOT_FINITE, _NONE_ALLOWED, _BIAS = map(tl.constexpr, (s.NOT_FINITE, s.NONE_ALLOWED, s.WATERMARK_BIAS))
_FAR = tl.constexpr(3e38)  # a cut that keeps every token which is not ruled out
_LEVELS, _LEVEL = tl.constexpr(16), tl.constexpr(1.25)  # distances, and the step between them. The last is _FAR
_BEST, _PLACE, _PEAK, _EXPONENTIALS, _BROKEN, _SUMMARY = map(tl.constexpr, range(6))  # of a chunk


class GpuSampler(TorchSampler):
    def draw(self, logits: Tensor, scores: Tensor, given: Controls) -> tuple[Tensor, Tensor]:
        return draw(logits, scores, given.table, given.masks)


def draw(logits: Tensor, scores: Tensor, table: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Its launches depend on nothing but the shape, so a graph can hold them."""
    rows, vocab = logits.shape
    span = min(max(triton.next_power_of_2(vocab) // 4, 128), 4096)
    chunks, levels = triton.cdiv(vocab, span), _LEVELS.value
    tokens, normalizers = table.new_empty(rows), table.new_empty(rows, dtype=torch.float32)
    summaries = normalizers.new_empty(rows, _SUMMARY.value, chunks)
    common = dict(
        scores=scores, stride=scores.stride(0), integers=table, floats=table.view(torch.float32), summaries=summaries,
        VOCAB=vocab, SPAN=span, CHUNKS=chunks, CHUNKS_PADDED=triton.next_power_of_2(chunks), num_warps=8,
    )  # fmt: skip
    tallies = dict(counts=table.new_empty(rows, chunks, levels), weights=normalizers.new_empty(rows, chunks, levels))
    green, listed = dict(masks=masks, MASK_BYTES=masks.shape[1]), table.new_empty(rows, vocab)
    _summarize[chunks, rows](logits=logits, stride_logits=logits.stride(0), **green, **common)
    _tally[chunks, rows](**tallies, **common)
    _shortlist[chunks, rows](listed=listed, **tallies, **common)
    _draw[(rows,)](tokens=tokens, normalizers=normalizers, listed=listed, **tallies, **green, **common)
    return tokens, normalizers


@triton.jit
def _summary(summaries, row, FIELD: tl.constexpr, absent, CHUNKS: tl.constexpr, CHUNKS_PADDED: tl.constexpr):
    chunks = tl.arange(0, CHUNKS_PADDED)
    return tl.load(summaries + (row * _SUMMARY + FIELD) * CHUNKS + chunks, chunks < CHUNKS, other=absent)


@triton.jit
def _distances(scores, at, live, best, inverse):
    return (best - tl.load(scores + at, live, other=-float("inf")).to(tl.float32)) * inverse


@triton.jit
def _favour(masks, integers, at, live, MASK_BYTES: tl.constexpr):
    green = tl.load(integers + _GREEN).to(tl.int64)
    bits = tl.load(masks + green * MASK_BYTES + at // 8, tl.where(green >= 0, live, False), other=0)
    return (bits.to(tl.int32) >> at % 8 & 1).to(tl.float32) * _BIAS


@triton.jit
def _needs_list(integers, floats):
    cut = (tl.load(integers + _TOP_K) > 0) | (tl.load(floats + _TOP_P) < 1) | (tl.load(floats + _MIN_P) > 0)
    return cut | (tl.load(floats + _TYPICAL_P) < 1) | (tl.load(integers + _GREEN) >= 0)


@triton.jit
def _reach(level):
    return tl.where(level < _LEVELS - 1, (level + 1) * _LEVEL, _FAR)


@triton.jit
def _level(counts, weights, integers, floats, row, CHUNKS: tl.constexpr, CHUNKS_PADDED: tl.constexpr):
    """The least that the cuts cannot pass, each chunk's tokens within it, and the weight of the whole row."""
    chunks, levels = tl.arange(0, CHUNKS_PADDED)[:, None], tl.arange(0, _LEVELS)
    cells = (row * CHUNKS + chunks) * _LEVELS + levels[None, :]
    each = tl.load(counts + cells, chunks < CHUNKS, other=0)
    weight = tl.sum(tl.load(weights + cells, chunks < CHUNKS, other=0.0), 0)
    top_k, min_p, whole = tl.load(integers + _TOP_K), tl.load(floats + _MIN_P), tl.max(weight, 0)
    by_share = (weight >= tl.load(floats + _TOP_P) * whole * 1.0001) | (tl.exp(-_reach(levels)) * 1.0001 < min_p)
    enough = tl.where(top_k > 0, tl.sum(each, 0) >= top_k, by_share)  # top-p is a share of what top-k leaves
    level = tl.min(tl.where(enough, levels, _LEVELS - 1), 0)
    return level, tl.sum(tl.where(levels[None, :] == level, each, 0), 1), whole


@triton.jit
def _summarize(
    logits, stride_logits, masks, scores, stride, integers, floats, summaries, MASK_BYTES: tl.constexpr,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, CHUNKS: tl.constexpr, CHUNKS_PADDED: tl.constexpr,
):  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    at, summary = chunk * SPAN + tl.arange(0, SPAN), summaries + row * _SUMMARY * CHUNKS + chunk
    integers, floats, live = integers + row * _WIDTH, floats + row * _WIDTH, at < VOCAB
    own = tl.load(logits + row * stride_logits + at, live, other=-float("inf")).to(tl.float32)
    score = tl.load(scores + row * stride + at, live, other=-float("inf")).to(tl.float32)
    if tl.load(floats + _INVERSE) == 0:
        score += _favour(masks, integers, at, live, MASK_BYTES)
    best = tl.max(score, 0)
    tl.store(summary + _BEST * CHUNKS, best)
    tl.store(summary + _PLACE * CHUNKS, tl.min(tl.where(score == best, at, VOCAB), 0).to(tl.float32))
    tl.store(summary + _BROKEN * CHUNKS, tl.max((live & ~(tl.abs(own) < float("inf"))).to(tl.float32), 0))
    if tl.load(integers + _TOP) >= 0:
        peak = tl.max(own, 0)
        tl.store(summary + _PEAK * CHUNKS, peak)
        tl.store(summary + _EXPONENTIALS * CHUNKS, tl.sum(tl.exp(own - peak), 0))


@triton.jit
def _tally(
    counts, weights, scores, stride, integers, floats, summaries,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, CHUNKS: tl.constexpr, CHUNKS_PADDED: tl.constexpr,
):  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    integers, floats, at = integers + row * _WIDTH, floats + row * _WIDTH, chunk * SPAN + tl.arange(0, SPAN)
    inverse = tl.load(floats + _INVERSE)
    if inverse > 0:
        best = tl.max(_summary(summaries, row, _BEST, -float("inf"), CHUNKS, CHUNKS_PADDED), 0)
        distance = _distances(scores + row * stride, at, at < VOCAB, best, inverse)
        weight, first = tl.exp(-distance), (row * CHUNKS + chunk) * _LEVELS
        for level in range(tl.where(_needs_list(integers, floats), 0, _LEVELS - 1), _LEVELS):
            within = distance <= _reach(level)
            tl.store(counts + first + level, tl.sum(within.to(tl.int32), 0))
            tl.store(weights + first + level, tl.sum(tl.where(within, weight, 0.0), 0))


@triton.jit
def _shortlist(
    listed, counts, weights, scores, stride, integers, floats, summaries,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, CHUNKS: tl.constexpr, CHUNKS_PADDED: tl.constexpr,
):  # fmt: skip
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    integers, floats, at = integers + row * _WIDTH, floats + row * _WIDTH, chunk * SPAN + tl.arange(0, SPAN)
    inverse = tl.load(floats + _INVERSE)
    if (inverse > 0) & _needs_list(integers, floats):
        best = tl.max(_summary(summaries, row, _BEST, -float("inf"), CHUNKS, CHUNKS_PADDED), 0)
        level, each, _ = _level(counts, weights, integers, floats, row, CHUNKS, CHUNKS_PADDED)
        before = tl.sum(tl.where(tl.arange(0, CHUNKS_PADDED) < chunk, each, 0), 0)
        within = _distances(scores + row * stride, at, at < VOCAB, best, inverse) <= _reach(level)
        tl.store(listed + row * VOCAB + before + tl.cumsum(within.to(tl.int32), 0) - 1, at, within)


@triton.jit
def _draw(
    tokens, normalizers, listed, counts, weights, masks, scores, stride, integers, floats, summaries,
    MASK_BYTES: tl.constexpr, VOCAB: tl.constexpr, SPAN: tl.constexpr, CHUNKS: tl.constexpr,
    CHUNKS_PADDED: tl.constexpr,
):  # fmt: skip
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS_PADDED)
    scores, integers, floats = scores + row * stride, integers + row * _WIDTH, floats + row * _WIDTH
    bests = _summary(summaries, row, _BEST, -float("inf"), CHUNKS, CHUNKS_PADDED)
    best, places = tl.max(bests, 0), _summary(summaries, row, _PLACE, 0.0, CHUNKS, CHUNKS_PADDED).to(tl.int32)
    token = tl.min(tl.where(bests == best, places, VOCAB), 0)
    if tl.load(integers + _TOP) >= 0:
        peaks = _summary(summaries, row, _PEAK, -float("inf"), CHUNKS, CHUNKS_PADDED)
        peak, sums = tl.max(peaks, 0), _summary(summaries, row, _EXPONENTIALS, 0.0, CHUNKS, CHUNKS_PADDED)
        tl.store(normalizers + row, peak + tl.log(tl.sum(sums * tl.exp(peaks - peak), 0)))
    inverse, uniform = tl.load(floats + _INVERSE), tl.minimum(tl.load(floats + _UNIFORM), 1 - 2**-23)
    if tl.max(_summary(summaries, row, _BROKEN, 0.0, CHUNKS, CHUNKS_PADDED), 0) > 0:
        token = tl.full([], _NOT_FINITE, tl.int32)
    elif best == -float("inf"):
        token = tl.full([], _NONE_ALLOWED, tl.int32)
    elif (inverse > 0) & _needs_list(integers, floats):
        _, each, whole = _level(counts, weights, integers, floats, row, CHUNKS, CHUNKS_PADDED)
        token = _draw_listed(
            scores, listed + row * VOCAB, tl.sum(each, 0), masks, integers, floats, best, inverse, uniform, whole,
            token, MASK_BYTES, min(SPAN, 512),
        )  # fmt: skip
    elif inverse > 0:
        shares = tl.load(weights + (row * CHUNKS + chunks + 1) * _LEVELS - 1, chunks < CHUNKS, other=0.0)
        point = uniform * tl.sum(shares, 0)
        chunk = _at_point(chunks, shares, point)
        at = chunk * SPAN + tl.arange(0, SPAN)
        weight = tl.exp(-_distances(scores, at, at < VOCAB, best, inverse))
        token = _at_point(at, weight, point - tl.sum(tl.where(chunks < chunk, shares, 0.0), 0))
    tl.store(tokens + row, token)


@triton.jit
def _at_point(ids, weights, point):
    """The first of these ascending ids to pass the point. Where rounding finds none, the last with any weight."""
    last = tl.max(tl.where(weights > 0, ids, 0), 0)
    return tl.min(tl.where((tl.cumsum(weights, 0) > point) & (weights > 0), ids, last), 0)


@triton.jit
def _draw_listed(
    scores, listed, count, masks, integers, floats, best, inverse, uniform, whole, token, MASK_BYTES: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """Tokens stay if their distance is at most `cut`, and within `reach` of `mean`."""
    cut, reach, mean = tl.full([], _FAR, tl.float32), tl.full([], _FAR, tl.float32), tl.full([], 0.0, tl.float32)
    top_k, top_p = tl.load(integers + _TOP_K).to(tl.float32), tl.load(floats + _TOP_P)
    min_p, typical_p = tl.load(floats + _MIN_P), tl.load(floats + _TYPICAL_P)
    if top_k > 0:
        cut = _select(scores, listed, count, best, inverse, cut, mean, top_k, True, SPAN)
        whole, _ = _moments(scores, listed, count, best, inverse, cut, SPAN)
    if top_p < 1:
        cut = tl.minimum(cut, _select(scores, listed, count, best, inverse, cut, mean, top_p * whole, False, SPAN))
    if min_p > 0:
        cut = tl.minimum(cut, tl.abs(tl.log(min_p)))
    if typical_p < 1:
        whole, moment = _moments(scores, listed, count, best, inverse, cut, SPAN)
        mean = moment / whole
        reach = _select(scores, listed, count, best, inverse, cut, mean, typical_p * whole, False, SPAN)
    # Once for the whole weight, and then, adding in the same order, for the token at the point.
    point = tl.full([], float("inf"), tl.float32)
    for _turn in range(2):
        before = tl.full([], 0.0, tl.float32)
        for begin in range(0, count, SPAN):
            at, distance, weight = _weigh(scores, listed, count, begin, best, inverse, cut, SPAN)
            weight *= tl.exp(_favour(masks, integers, at, weight > 0, MASK_BYTES))
            weight = tl.where(tl.abs(distance - mean) <= reach, weight, 0.0)
            after = before + tl.sum(weight, 0)
            if (before <= point) & (after > point):
                token = _at_point(at, weight, point - before)
            before = after
        point = before * uniform
    return token


@triton.jit
def _moments(scores, listed, count, best, inverse, cut, SPAN: tl.constexpr):
    sums, moments = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32)
    for begin in range(0, count, SPAN):
        _, distance, weight = _weigh(scores, listed, count, begin, best, inverse, cut, SPAN)
        sums += weight
        moments += tl.where(weight > 0, distance, 0.0) * weight
    return tl.sum(sums, 0), tl.sum(moments, 0)


@triton.jit
def _select(scores, listed, count, best, inverse, cut, mean, wanted, COUNTING: tl.constexpr, SPAN: tl.constexpr):
    """The least reach around `mean` that holds `wanted` tokens, or that much weight, or else all that are listed.

    Floats that are not negative order as their bits do, so each pass settles four bits of it.
    """
    digits, found, wanted = tl.arange(0, 16), tl.full([], 0, tl.int32), tl.maximum(wanted, 1e-30)
    for step in range(8):
        shift = tl.maximum(27 - 4 * step, 0)
        bounds = found + (digits << shift) + ((1 << shift) - 1)
        sums = tl.zeros([16, SPAN], tl.float32)
        for begin in range(0, count, SPAN):
            _, distance, weight = _weigh(scores, listed, count, begin, best, inverse, cut, SPAN)
            if COUNTING:
                weight = (distance <= cut).to(tl.float32)
            bits = tl.abs(distance - mean).to(tl.int32, bitcast=True)
            sums += tl.where(bits[None, :] <= bounds[:, None], weight[None, :], 0.0)
        held = tl.sum(sums, 1)
        found += tl.sum((held < tl.minimum(wanted, tl.max(held, 0))).to(tl.int32), 0) << shift
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _weigh(scores, listed, count, begin, best, inverse, cut, SPAN: tl.constexpr):
    places = begin + tl.arange(0, SPAN)
    at = tl.load(listed + places, places < count, other=0)
    distance = _distances(scores, at, places < count, best, inverse)
    return at, distance, tl.where(distance <= cut, tl.exp(-distance), 0.0)
