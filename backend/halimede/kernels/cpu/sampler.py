"""The sampler as a native kernel: a task per row, and no sort."""

import math

import numpy as np
import torch

from halimede.kernels import sampling as s
from halimede.kernels.cpu.runtime.compiler import native
from halimede.kernels.cpu.runtime.pool import Grid, Pool, Program
from halimede.kernels.cpu.runtime.simd import (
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
from halimede.kernels.sampling import Sampler, SamplerOutput, SamplingRows, SamplingState
from halimede.protocol.request import PositionLogprobs

# The tables that a call reads. Each is an address, followed by the width of a row in bytes.
_LOGITS, _MASKS, _TOKENS, _BIAS_IDS, _BIASES, _BANNED, _TABLES = range(0, 14, 2)
_USUAL_ALTERNATIVES = 20

_ONE = 2.0**40  # weights, at most 1, are summed as integers in these units
_BUCKETS = 2048


class CpuSampler(Sampler):
    def __init__(self, pool: Pool, rows: int) -> None:
        self._pool, self._rows = pool, rows
        self._make_room(_USUAL_ALTERNATIVES)

    def _make_room(self, alternatives: int) -> None:
        """A row's results are the token, then the alternatives; and their logprobs. The rank comes last."""
        rows, width = self._rows, alternatives + 2
        count, tokens = torch.zeros(1, dtype=torch.int32), torch.zeros(rows, width, dtype=torch.int32)
        tables, given = torch.zeros(_TABLES, dtype=torch.int64), torch.zeros(rows, s.WIDTH, dtype=torch.int32)
        logprobs = torch.zeros(rows, width)
        self._alternatives, self._program = alternatives, Program()
        self._program.add(
            _sample, Grid(count, block=1), tables=tables, integers=given, floats=given.view(torch.float32),
            tokens=tokens, logprobs=logprobs, width=width,
        )  # fmt: skip
        self._program.seal()
        self._count, self._tables, self._given = count.numpy(), tables.numpy(), given.numpy()
        self._tokens, self._logprobs = tokens.numpy(), logprobs.numpy()
        self._state: SamplingState | None = None

    def sample(self, logits: torch.Tensor, rows: SamplingRows) -> SamplerOutput:
        tops = rows.table[:, s.TOP]
        scoring = (tops >= 0).nonzero()[0].tolist()
        if scoring and tops.max() > self._alternatives:
            self._make_room(int(tops.max()))
        if rows.state is not self._state:
            self._state = rows.state
            self._tables[_TOKENS:] = [each for table in rows.state for each in (table.data_ptr(), 4 * table.stride(0))]
        count, vocab = logits.shape
        self._count[0] = count
        self._tables[:_TOKENS] = logits.data_ptr(), 4 * vocab, rows.masks.ctypes.data, rows.masks.shape[1]
        self._given[:count] = rows.table
        self._pool.run(self._program)
        tokens = self._tokens[:count, 0].copy()
        scored = {row: self._scored(row, tops[row]) for row in scoring}
        return SamplerOutput(torch.from_numpy(tokens), lambda: (tokens, scored))

    def _scored(self, row: int, top: int) -> PositionLogprobs:
        tokens, logprobs = self._tokens[row, : top + 1].tolist(), self._logprobs[row, : top + 1].tolist()
        alternatives = s.alternatives(tokens[1:], logprobs[1:])
        return PositionLogprobs(tokens[0], logprobs[0], int(self._tokens[row, -1]), alternatives)


def _sample(
    row: int, _: int, __: int, scratch: Ptr, tables: Ptr, integers: Ptr, floats: Ptr, tokens: Ptr, logprobs: Ptr,
    width: int,
) -> None:  # fmt: skip
    given, knobs, results = integers + row * s.WIDTH, floats + row * s.WIDTH, tokens + row * width
    logits, vocab = as_floats(_row(tables, _LOGITS, row)), tables[_LOGITS + 1] // 4
    size = (vocab + LANES - 1) // LANES * LANES
    scores, weights, broken = scratch, scratch + size, splat(0)
    for at in range(0, size, LANES):
        values = load_first(logits + at, vocab - at)
        broken = fma(values, 0, broken)
        store(scores + at, values if at + LANES <= vocab else keep(values, 0, vocab - at, -math.inf))
    if total(broken) != 0:
        results[0] = s.NOT_FINITE
        return
    most, whole = np.float32(0), 0.0
    if given[s.TOP] >= 0:
        most = _largest(scores, size)
        whole = _weigh(weights, scores, size, most, np.float32(1))

    if given[s.FORCED]:
        token = as_ints(_row(tables, _TOKENS, given[s.SLOT]))[given[s.POSITION]]
    else:
        _edit(scores, weights, tables, given, knobs)
        token = (
            _draw(scores, weights, size, tables, given, knobs)
            if knobs[s.INVERSE]
            else _best(scores, size, tables, given)
        )
    results[0] = token
    if given[s.TOP] >= 0 and token >= 0:
        normalizer = float(most) + math.log(whole)
        if given[s.MODE] & s.PROCESSED:
            normalizer = _process(scores, weights, logits, vocab, tables, given, knobs)
            logits = scores
        if given[s.MODE] & s.LOGITS:
            normalizer = 0.0
        results[width - 1] = _score(results, logprobs + row * width, logits, vocab, given[s.TOP], normalizer)


@native
def _process(scores: Ptr, weights: Ptr, logits: Ptr, vocab: int, tables: Ptr, given: Ptr, knobs: Ptr) -> float:
    """After the draw, whose weights show what was cut: the scores that it drew by, and the log of their sum of exps."""
    size = (vocab + LANES - 1) // LANES * LANES
    for at in range(0, size, LANES):
        store(scores + at, keep(load_first(logits + at, vocab - at), 0, vocab - at, -math.inf))
    _edit(scores, weights + size, tables, given, knobs)
    cuts = given[s.TOP_K] > 0 or knobs[s.TOP_P] < 1 or knobs[s.MIN_P] > 0 or knobs[s.TYPICAL_P] < 1
    for at in range(0, size if knobs[s.INVERSE] else 0, LANES):
        values = load(scores + at) * knobs[s.INVERSE]
        store(scores + at, if_less(splat(0), load(weights + at), values, -math.inf) if cuts else values)
    for token in range(vocab if given[s.GREEN] >= 0 else 0):
        if _has(tables, given[s.GREEN], token):
            scores[token] += s.WATERMARK_BIAS
    most = _largest(scores, size)
    return float(most) + math.log(_weigh(weights, scores, size, most, np.float32(1)))


@native
def _row(tables: Ptr, table: int, row: int) -> int:
    return tables[table] + row * tables[table + 1]


@native
def _has(tables: Ptr, mask: int, token: int) -> int:
    return as_bytes(_row(tables, _MASKS, mask))[token >> 3] >> (token & 7) & 1


@native
def _edit(scores: Ptr, spare: Ptr, tables: Ptr, given: Ptr, knobs: Ptr) -> None:
    slot = given[s.SLOT]
    for index in range(given[s.BIASES]):
        scores[as_ints(_row(tables, _BIAS_IDS, slot))[index]] += as_floats(_row(tables, _BIASES, slot))[index]
    history, length, penalty = as_ints(_row(tables, _TOKENS, slot)), given[s.POSITION], knobs[s.REPETITION]
    if penalty != 1:
        for index in range(length):
            spare[history[index]] = scores[history[index]]
        for index in range(length):
            score = spare[history[index]]
            scores[history[index]] = max(score * penalty, -s.HUGE) if score < 0 else min(score / penalty, s.HUGE)
    if knobs[s.FREQUENCY] or knobs[s.PRESENCE]:
        for index in range(given[s.PROMPT], length):
            spare[history[index]] = knobs[s.PRESENCE]
        for index in range(given[s.PROMPT], length):
            scores[history[index]] -= knobs[s.FREQUENCY] + spare[history[index]]
            spare[history[index]] = 0
    for index in range(given[s.BANNED]):
        scores[as_ints(_row(tables, _BANNED, slot))[index]] = -math.inf
    if given[s.MASK] >= 0:
        for token in range(tables[_LOGITS + 1] // 4):
            if not _has(tables, given[s.MASK], token):
                scores[token] = -math.inf


@native
def _best(scores: Ptr, size: int, tables: Ptr, given: Ptr) -> int:
    for token in range(size if given[s.GREEN] >= 0 else 0):
        if _has(tables, given[s.GREEN], token):
            scores[token] += s.WATERMARK_BIAS
    most, token = _largest(scores, size), 0
    while largest(load(scores + token)) < most:
        token += LANES
    while scores[token] < most:
        token += 1
    return token if most > -math.inf else s.NONE_ALLOWED


@native
def _draw(scores: Ptr, weights: Ptr, size: int, tables: Ptr, given: Ptr, knobs: Ptr) -> int:
    most, spare = _largest(scores, size), as_longs(weights + size)
    if most == -math.inf:
        return s.NONE_ALLOWED
    whole = _weigh(weights, scores, size, most, knobs[s.INVERSE])
    if given[s.TOP_K] > 0:
        whole = _trim(weights, scores, size, _cut(scores, weights, size, 0.0, -given[s.TOP_K], spare))
    if knobs[s.TOP_P] < 1:
        # Tokens this light cannot outweigh what is cut, even all together, so none of them is at the cut.
        floor = (1 - knobs[s.TOP_P]) * whole / size
        mass = max(int(knobs[s.TOP_P] * whole * _ONE), 1)
        whole = _trim(weights, scores, size, _cut(scores, weights, size, floor, mass, spare))
    if knobs[s.MIN_P]:
        whole = _trim(weights, weights, size, knobs[s.MIN_P])
    if knobs[s.TYPICAL_P] < 1:
        _typicality(scores, weights, size, most, knobs[s.INVERSE], whole)
        mass = max(int(knobs[s.TYPICAL_P] * whole * _ONE), 1)
        whole = _trim(weights, scores, size, _cut(scores, weights, size, 0.0, mass, spare))
    if given[s.GREEN] >= 0:
        for token in range(size):
            if _has(tables, given[s.GREEN], token):
                weights[token] *= math.exp(s.WATERMARK_BIAS)
        whole = _trim(weights, weights, size, np.float32(0))

    left, start, token = knobs[s.UNIFORM] * whole, 0, 0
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
        store(scores + at, maximum((load(scores + at) - most) * inverse, -s.HUGE))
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
def _score(tokens: Ptr, logprobs: Ptr, logits: Ptr, vocab: int, top: int, normalizer: float | np.floating) -> int:
    """Gives the token's rank."""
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
    for place in range(top + 1):
        logprobs[place] = logprobs[place] - normalizer
    return rank
