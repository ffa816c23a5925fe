"""Draws a token from each row of scores with no sort: one program a row, and a radix selection for each cut.

A token's distance is how far its score lies below the best, over the temperature. Its weight is exp(-distance).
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


class GpuSampler(TorchSampler):
    def draw(self, logits: Tensor, scores: Tensor, given: Controls) -> tuple[Tensor, Tensor]:
        rows, vocab = logits.shape
        tokens, normalizers = given.table.new_empty(rows), scores.new_empty(rows)
        span = min(max(triton.next_power_of_2(vocab) // 2, 128), 8192)
        _draw[(rows,)](
            tokens=tokens, normalizers=normalizers, logits=logits.contiguous(), scores=scores, integers=given.table,
            floats=given.table.view(torch.float32), masks=given.masks, VOCAB=vocab, STRIDE=scores.stride(0),
            MASK_BYTES=given.masks.shape[1], SPAN=span, NARROW=min(span, 1024), num_warps=16,
        )  # fmt: skip
        return tokens, normalizers


@triton.jit
def _draw(
    tokens, normalizers, logits, scores, integers, floats, masks,
    VOCAB: tl.constexpr, STRIDE: tl.constexpr, MASK_BYTES: tl.constexpr, SPAN: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, scores = logits + row * VOCAB, scores + row * STRIDE
    integers, floats = integers + row * _WIDTH, floats + row * _WIDTH
    inverse, marked = tl.load(floats + _INVERSE), tl.where(tl.load(integers + _GREEN) >= 0, VOCAB, 0)
    green = masks + tl.maximum(tl.load(integers + _GREEN), 0).to(tl.int64) * MASK_BYTES
    offsets = tl.arange(0, SPAN)

    peaks = tl.full([SPAN], -float("inf"), tl.float32)
    bests = tl.full([SPAN], -float("inf"), tl.float32)
    places = tl.full([SPAN], 0, tl.int32)
    broken = tl.full([SPAN], 0, tl.int32)
    for begin in range(0, VOCAB, SPAN):
        at = begin + offsets
        own = tl.load(logits + at, at < VOCAB, other=-float("inf")).to(tl.float32)
        broken |= ((at < VOCAB) & ~(tl.abs(own) < float("inf"))).to(tl.int32)
        peaks = tl.maximum(peaks, own)
        score = tl.load(scores + at, at < VOCAB, other=-float("inf"))
        score += _favour(green, at, tl.where(inverse == 0, marked, 0))
        places = tl.where(score > bests, at, places)
        bests = tl.maximum(bests, score)
    best = tl.max(bests, 0)
    token = tl.min(tl.where(bests == best, places, VOCAB), 0)

    if tl.load(integers + _TOP) >= 0:
        peak = tl.max(peaks, 0)
        sums = tl.full([SPAN], 0.0, tl.float32)
        for begin in range(0, VOCAB, SPAN):
            sums += tl.exp(
                tl.load(logits + begin + offsets, begin + offsets < VOCAB, other=-float("inf")).to(tl.float32) - peak
            )
        tl.store(normalizers + row, peak + tl.log(tl.sum(sums, 0)))

    if tl.max(broken, 0) > 0:
        token = tl.full([], _NOT_FINITE, tl.int32)
    elif best == -float("inf"):
        token = tl.full([], _NONE_ALLOWED, tl.int32)
    elif inverse > 0:
        token = _sample(scores, integers, floats, green, marked, best, inverse, token, VOCAB, SPAN, NARROW)
    tl.store(tokens + row, token)


@triton.jit
def _sample(
    scores, integers, floats, green, marked, best, inverse, token,
    VOCAB: tl.constexpr, SPAN: tl.constexpr, NARROW: tl.constexpr,
):  # fmt: skip
    """Tokens stay if their distance is at most `cut`, and within `reach` of `mean`."""
    cut, reach, mean = tl.full([], _FAR, tl.float32), tl.full([], _FAR, tl.float32), tl.full([], 0.0, tl.float32)
    top_k, top_p = tl.load(integers + _TOP_K).to(tl.float32), tl.load(floats + _TOP_P)
    min_p, typical_p = tl.load(floats + _MIN_P), tl.load(floats + _TYPICAL_P)
    offsets = tl.arange(0, SPAN)
    if top_k > 0:
        cut = _select(scores, best, inverse, cut, mean, top_k, True, VOCAB, NARROW)
    if top_p < 1:
        cut = _select(scores, best, inverse, cut, mean, top_p, False, VOCAB, NARROW)
    if min_p > 0:
        cut = tl.minimum(cut, tl.abs(tl.log(min_p)))
    if typical_p < 1:
        sums, moments = tl.full([SPAN], 0.0, tl.float32), tl.full([SPAN], 0.0, tl.float32)
        for begin in range(0, VOCAB, SPAN):
            distance, weight = _weigh(scores, begin + offsets, best, inverse, cut, VOCAB)
            sums += weight
            moments += tl.where(weight > 0, distance, 0.0) * weight
        mean = tl.sum(moments, 0) / tl.sum(sums, 0)
        reach = _select(scores, best, inverse, cut, mean, typical_p, False, VOCAB, NARROW)

    # Once for the whole weight, and then, adding in the same order, for the token at the point.
    point = tl.full([], float("inf"), tl.float32)
    for _ in range(2):
        before = tl.full([], 0.0, tl.float32)
        for begin in range(0, VOCAB, SPAN):
            at = begin + offsets
            distance, weight = _weigh(scores, at, best, inverse, cut, VOCAB)
            weight = tl.where(tl.abs(distance - mean) <= reach, weight * tl.exp(_favour(green, at, marked)), 0.0)
            after = before + tl.sum(weight, 0)
            if (before <= point) & (after > point):  # where rounding finds none past it, the last with any weight
                first = tl.min(tl.where((before + tl.cumsum(weight, 0) > point) & (weight > 0), at, VOCAB), 0)
                token = tl.minimum(first, tl.max(tl.where(weight > 0, at, 0), 0))
            before = after
        point = before * tl.minimum(tl.load(floats + _UNIFORM), 1 - 2**-23)
    return token


@triton.jit
def _select(scores, best, inverse, cut, mean, wanted, COUNTING: tl.constexpr, VOCAB: tl.constexpr, SPAN: tl.constexpr):
    """The least reach around `mean` that holds `wanted` tokens, or that share of the weight.

    Floats that are not negative order as their bits do, so each pass settles four bits of it.
    """
    digits, found = tl.arange(0, 16), tl.full([], 0, tl.int32)
    for step in range(8):
        shift = tl.maximum(27 - 4 * step, 0)
        bounds = found + (digits << shift) + ((1 << shift) - 1)
        sums = tl.full([16, SPAN], 0.0, tl.float32)
        for begin in range(0, VOCAB, SPAN):
            distance, weight = _weigh(scores, begin + tl.arange(0, SPAN), best, inverse, cut, VOCAB)
            if COUNTING:
                weight = (distance <= cut).to(tl.float32)
            bits = tl.abs(distance - mean).to(tl.int32, bitcast=True)
            sums += tl.where(bits[None, :] <= bounds[:, None], weight[None, :], 0.0)
        held = tl.sum(sums, 1)
        if not COUNTING:
            wanted = tl.where(step == 0, tl.maximum(wanted * tl.max(held, 0), 1e-30), wanted)
        found += tl.sum((held < tl.minimum(wanted, tl.max(held, 0))).to(tl.int32), 0) << shift
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _weigh(scores, at, best, inverse, cut, VOCAB: tl.constexpr):
    distance = (best - tl.load(scores + at, at < VOCAB, other=-float("inf"))) * inverse
    return distance, tl.where(distance <= cut, tl.exp(-distance), 0.0)


@triton.jit
def _favour(green, at, marked):
    """`marked` is the number of tokens that `green` covers, or 0."""
    return (tl.load(green + at // 8, at < marked, other=0).to(tl.int32) >> at % 8 & 1).to(tl.float32) * _BIAS
