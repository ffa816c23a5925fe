"""The sampler of kernels/sampling.py as a native kernel: a task per row, and no sort."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from halimede.kernels.cpu.compiler import native
from halimede.kernels.cpu.pool import Pool, Program
from halimede.kernels.cpu.simd import (
    LANES,
    Ptr,
    absolute,
    as_bytes,
    as_floats,
    as_ints,
    as_longs,
    exp,
    fma,
    if_less,
    keep,
    largest,
    load,
    load_first,
    maximum,
    splat,
    store,
    total,
)
from halimede.kernels.sampling import (
    HUGE,
    NONE_ALLOWED,
    NOT_FINITE,
    WATERMARK_BIAS,
    SamplerOutput,
    SamplingRow,
    green_list,
)
from halimede.protocol.params import MAX_LOGPROBS
from halimede.protocol.request import PositionLogprobs

# A row's int64s. Each list is an address followed by a length.
_LOGITS, _VOCAB, _TOP_K, _FORCED, _TOP, _PROMPT = range(6)
_HISTORY, _BANNED, _MASK, _GREEN, _BIAS_IDS, _BIASES, _INTEGERS = range(6, 20, 2)
# Its float32s.
_INVERSE, _TOP_P, _MIN_P, _TYPICAL_P, _REPETITION, _FREQUENCY, _PRESENCE, _UNIFORM, _FLOATS = range(9)
# Its results: the token, then the alternatives; and their logprobs. The rank comes last.
_RESULTS = MAX_LOGPROBS + 2

_ONE = 2.0**40  # weights, at most 1, are summed as integers in these units
_BUCKETS = 2048


class Sampler:
    def __init__(self, pool: Pool, rows: int) -> None:
        count, tokens = torch.zeros(1, dtype=torch.int32), torch.zeros(rows, _RESULTS, dtype=torch.int32)
        integers, floats = torch.zeros(rows, _INTEGERS, dtype=torch.int64), torch.zeros(rows, _FLOATS)
        logprobs = torch.zeros(rows, _RESULTS)
        self._pool, self._program = pool, Program()
        self._program.add(_sample, count, 1, 1, integers, floats, tokens, logprobs)
        self._program.seal()
        self._count, self._integers, self._floats = count.numpy(), integers.numpy(), floats.numpy()
        self._tokens, self._logprobs = tokens.numpy(), logprobs.numpy()

    def __call__(self, logits: torch.Tensor, choices: Sequence[SamplingRow]) -> list[SamplerOutput]:
        vocab, address, alive = logits.shape[1], logits.data_ptr(), []
        for row, c in enumerate(choices):
            p, forced, top = c.params, -1 if c.forced is None else c.forced, -1 if c.top is None else min(c.top, vocab)
            top_k = p.top_k if p.top_k < vocab else 0
            self._integers[row] = (address + 4 * vocab * row, vocab, top_k, forced, top, c.prompt_length, *[0] * 12)
            self._floats[row] = (
                p.temperature and _bounded(1 / p.temperature),
                *(p.top_p, p.min_p, p.typical_p, _bounded(p.repetition_penalty)),
                *(p.frequency_penalty, p.presence_penalty, c.uniform),
            )
            for column, array in _lists(c, vocab).items():
                self._integers[row, column : column + 2] = array.ctypes.data, len(array)
                alive.append(array)
        self._count[0] = len(choices)
        self._pool.run(self._program)
        tokens = self._tokens[: len(choices), 0].tolist()
        return [
            SamplerOutput(token, None if c.top is None or token < 0 else self._scored(row, min(c.top, vocab)))
            for row, (c, token) in enumerate(zip(choices, tokens, strict=True))
        ]

    def _scored(self, row: int, top: int) -> PositionLogprobs:
        tokens, logprobs = self._tokens[row].tolist(), self._logprobs[row].tolist()
        return PositionLogprobs(
            tokens[0], logprobs[0], tokens[-1], list(zip(tokens, logprobs, strict=True))[1 : top + 1]
        )


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / HUGE), HUGE)


def _lists(choice: SamplingRow, vocab: int) -> dict[int, np.ndarray]:
    lists, params = {}, choice.params
    if len(choice.history):
        lists[_HISTORY] = np.array(choice.history, np.int32)
    if choice.banned:
        lists[_BANNED] = np.array(list(choice.banned), np.int32)
    if choice.mask is not None:
        lists[_MASK] = np.frombuffer(choice.mask.ljust(vocab // 8 + 1, b"\0"), np.uint8)
    if params.watermark:
        lists[_GREEN] = green_list(choice.history[-1], vocab)
    if params.logit_bias:
        lists[_BIAS_IDS] = np.array(list(params.logit_bias), np.int32)
        lists[_BIASES] = np.array(list(params.logit_bias.values()), np.float32)
    return lists


def _sample(row: int, _: int, __: int, scratch: Ptr, integers: Ptr, floats: Ptr, tokens: Ptr, logprobs: Ptr) -> None:
    given, knobs, results = integers + row * _INTEGERS, floats + row * _FLOATS, tokens + row * _RESULTS
    logits, vocab = as_floats(given[_LOGITS]), given[_VOCAB]
    size = (vocab + LANES - 1) // LANES * LANES
    scores, weights, broken = scratch, scratch + size, splat(0)
    for at in range(0, size, LANES):
        values = load_first(logits + at, vocab - at)
        broken = fma(values, 0, broken)
        store(scores + at, values if at + LANES <= vocab else keep(values, 0, vocab - at, -math.inf))
    if total(broken) != 0:
        results[0] = NOT_FINITE
        return
    most, whole = np.float32(0), 0.0
    if given[_TOP] >= 0:
        most = _largest(scores, size)
        whole = _weigh(weights, scores, size, most, np.float32(1))

    token = given[_FORCED]
    if token < 0:
        _edit(scores, weights, given, knobs)
        token = _draw(scores, weights, size, given, knobs) if knobs[_INVERSE] else _best(scores, size, given)
    results[0] = token
    if given[_TOP] >= 0 and token >= 0:
        _score(results, logprobs + row * _RESULTS, logits, vocab, given[_TOP], most + math.log(whole))


@native
def _edit(scores: Ptr, spare: Ptr, given: Ptr, knobs: Ptr) -> None:
    for index in range(given[_BIAS_IDS + 1]):
        scores[as_ints(given[_BIAS_IDS])[index]] += as_floats(given[_BIASES])[index]
    history, length, penalty = as_ints(given[_HISTORY]), given[_HISTORY + 1], knobs[_REPETITION]
    if penalty != 1:
        for index in range(length):
            spare[history[index]] = scores[history[index]]
        for index in range(length):
            score = spare[history[index]]
            scores[history[index]] = max(score * penalty, -HUGE) if score < 0 else min(score / penalty, HUGE)
    if knobs[_FREQUENCY] or knobs[_PRESENCE]:
        for index in range(given[_PROMPT], length):
            spare[history[index]] = knobs[_PRESENCE]
        for index in range(given[_PROMPT], length):
            scores[history[index]] -= knobs[_FREQUENCY] + spare[history[index]]
            spare[history[index]] = 0
    for index in range(given[_BANNED + 1]):
        scores[as_ints(given[_BANNED])[index]] = -math.inf
    if given[_MASK]:
        for token in range(given[_VOCAB]):
            if not as_bytes(given[_MASK])[token >> 3] >> (token & 7) & 1:
                scores[token] = -math.inf


@native
def _best(scores: Ptr, size: int, given: Ptr) -> int:
    for index in range(given[_GREEN + 1]):
        scores[as_ints(given[_GREEN])[index]] += WATERMARK_BIAS
    most, token = _largest(scores, size), 0
    while largest(load(scores + token)) < most:
        token += LANES
    while scores[token] < most:
        token += 1
    return token if most > -math.inf else NONE_ALLOWED


@native
def _draw(scores: Ptr, weights: Ptr, size: int, given: Ptr, knobs: Ptr) -> int:
    most, spare = _largest(scores, size), as_longs(weights + size)
    if most == -math.inf:
        return NONE_ALLOWED
    whole = _weigh(weights, scores, size, most, knobs[_INVERSE])
    if given[_TOP_K] > 0:
        whole = _trim(weights, scores, size, _cut(scores, weights, size, 0.0, -given[_TOP_K], spare))
    if knobs[_TOP_P] < 1:
        # Tokens this light cannot outweigh what is cut, even all together, so none of them is at the cut.
        floor = (1 - knobs[_TOP_P]) * whole / size
        mass = max(int(knobs[_TOP_P] * whole * _ONE), 1)
        whole = _trim(weights, scores, size, _cut(scores, weights, size, floor, mass, spare))
    if knobs[_MIN_P]:
        whole = _trim(weights, weights, size, knobs[_MIN_P])
    if knobs[_TYPICAL_P] < 1:
        _typicality(scores, weights, size, most, knobs[_INVERSE], whole)
        mass = max(int(knobs[_TYPICAL_P] * whole * _ONE), 1)
        whole = _trim(weights, scores, size, _cut(scores, weights, size, 0.0, mass, spare))
    if given[_GREEN]:
        for index in range(given[_GREEN + 1]):
            weights[as_ints(given[_GREEN])[index]] *= math.exp(WATERMARK_BIAS)
        whole = _trim(weights, weights, size, np.float32(0))

    left, start, token = knobs[_UNIFORM] * whole, 0, 0
    for at in range(0, size, LANES):
        part = total(load(weights + at))
        if part > 0:
            start = at
            if left < part:
                break
            left -= part
    else:
        left = math.inf  # rounding left something over: it belongs to the last token
    for at in range(start, start + LANES):
        if weights[at] > 0 and left >= 0:
            token, left = at, left - weights[at]
    return token


@native
def _largest(scores: Ptr, size: int) -> np.float32:
    most = splat(-math.inf)
    for at in range(0, size, LANES):
        most = maximum(load(scores + at), most)
    return largest(most)


@native
def _weigh(weights: Ptr, scores: Ptr, size: int, most: np.float32, inverse: np.float32) -> float:
    whole = 0.0
    for at in range(0, size, LANES):
        values = exp((load(scores + at) - most) * inverse)
        store(weights + at, values)
        whole += total(values)
    return whole


@native
def _trim(weights: Ptr, keys: Ptr, size: int, cut: np.float32) -> float:
    """Rules out the tokens whose key is below the cut, and gives the weight of the rest."""
    whole = 0.0
    for at in range(0, size, LANES):
        values = if_less(load(keys + at), cut, 0, load(weights + at))
        store(weights + at, values)
        whole += total(values)
    return whole


@native
def _typicality(scores: Ptr, weights: Ptr, size: int, most: np.float32, inverse: np.float32, whole: float) -> None:
    """Scores become minus the distance of each token's surprise from the entropy."""
    mean = 0.0
    for at in range(0, size, LANES):
        store(scores + at, maximum((load(scores + at) - most) * inverse, -HUGE))
        mean += total(load(scores + at) * load(weights + at))
    for at in range(0, size, LANES):
        store(scores + at, absolute(load(scores + at) - mean / whole) * -1)


@native
def _cut(keys: Ptr, weights: Ptr, size: int, floor: float, mass: int, buckets: Ptr) -> np.float32:
    """The highest key such that the tokens at or above it weigh `mass`; if that is negative, number `-mass`.

    A radix selection over the tokens heavier than `floor`, 11 bits of the key at a time.
    """
    alive, count, counting, mass = as_ints(buckets + _BUCKETS), 0, mass < 0, abs(mass)
    for at in range(0, size, LANES):
        if largest(load(weights + at)) > floor:
            for token in range(at, at + LANES):
                alive[count] = token
                count += weights[token] > floor
    for shift in range(22, -1, -11):
        for bucket in range(_BUCKETS):
            buckets[bucket] = 0
        for index in range(count):
            token = alive[index]
            buckets[_digit(keys, token, shift)] += 1 if counting else int(weights[token] * _ONE) + 1
        bucket = _BUCKETS - 1
        while bucket >= 0 and buckets[bucket] < mass:
            bucket, mass = bucket - 1, mass - buckets[bucket]
        if bucket < 0:
            break
        before, count = count, 0
        for index in range(before):
            alive[count] = alive[index]
            count += _digit(keys, alive[index], shift) == bucket
    lowest = np.float32(math.inf)
    for index in range(count):
        lowest = min(lowest, keys[alive[index]])
    return lowest if count else np.float32(-math.inf)


@native
def _digit(keys: Ptr, token: int, shift: int) -> int:
    """Part of an integer that orders as the float does."""
    bits = as_ints(keys)[token]
    return (-bits if bits < 0 else bits + 2**31) >> shift & _BUCKETS - 1


@native
def _score(tokens: Ptr, logprobs: Ptr, logits: Ptr, vocab: int, top: int, normalizer: float | np.floating) -> None:
    own, rank = logits[tokens[0]], 1
    logprobs[0] = own
    for place in range(1, top + 1):
        logprobs[place] = -math.inf
    for at in range(0, vocab, LANES):
        if largest(load_first(logits + at, vocab - at)) <= min(own, logprobs[top]):
            continue
        for token in range(at, min(at + LANES, vocab)):
            rank += logits[token] > own
            place = top
            while place and logits[token] > logprobs[place]:
                if place < top:
                    tokens[place + 1], logprobs[place + 1] = tokens[place], logprobs[place]
                tokens[place], logprobs[place] = token, logits[token]
                place -= 1
    tokens[_RESULTS - 1] = rank
    for place in range(top + 1):
        logprobs[place] = logprobs[place] - normalizer
