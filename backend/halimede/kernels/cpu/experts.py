"""Routing for a mixture of experts. The products themselves are dense.linear, run on jobs."""

import math

from halimede.kernels.cpu.simd import LANES, Ptr, as_ints, fma, load_first, splat, store_first


def route(
    start: int, stop: int, _: int, scratch: Ptr, chosen: Ptr, shares: Ptr, logits: Ptr, experts: int, top_k: int,
    normalize: int,
) -> None:  # fmt: skip
    """Each row's experts, best first, and their shares."""
    for row in range(start, stop):
        scores, most, whole, taken = logits + row * experts, -math.inf, 0.0, 0.0
        for expert in range(experts):
            most = max(most, scores[expert])
        for expert in range(experts):
            scratch[expert] = math.exp(scores[expert] - most)
            whole += scratch[expert]
        for place in range(row * top_k, (row + 1) * top_k):
            best = 0
            for expert in range(experts):
                if scratch[expert] > scratch[best]:
                    best = expert
            chosen[place], shares[place] = best, scratch[best]
            taken += scratch[best]
            scratch[best] = -1
        for place in range(row * top_k, (row + 1) * top_k):
            shares[place] = shares[place] / (taken if normalize else whole)


def arrange(
    _: int, rows: int, __: int, scratch: Ptr, counts: Ptr, jobs: Ptr, sources: Ptr, slots: Ptr, chosen: Ptr,
    experts: int, top_k: int, job_rows: int,
) -> None:  # fmt: skip
    """Sorts the (row, expert) pairs into slots by expert, and cuts those into jobs. counts: slots, then jobs."""
    cursors = as_ints(scratch)
    for expert in range(experts):
        cursors[expert] = 0
    for place in range(rows * top_k):
        cursors[chosen[place]] += 1
    start = count = 0
    for expert in range(experts):
        stop, cursors[expert] = start + cursors[expert], start
        for first in range(start, stop, job_rows):
            jobs[3 * count], jobs[3 * count + 1], jobs[3 * count + 2] = expert, first, min(first + job_rows, stop)
            count += 1
        start = stop
    for place in range(rows * top_k):
        slots[place] = cursors[chosen[place]]
        sources[slots[place]] = place // top_k
        cursors[chosen[place]] += 1
    counts[0], counts[1] = start, count


def combine(
    start: int, stop: int, _: int, __: Ptr, out: Ptr, results: Ptr, width: int, slots: Ptr, shares: Ptr, top_k: int
) -> None:
    for row in range(start, stop):
        for index in range(0, width, LANES):
            mixed = splat(0)
            for place in range(row * top_k, (row + 1) * top_k):
                mixed = fma(load_first(results + (slots[place] * width + index), width - index), shares[place], mixed)
            store_first(out + (row * width + index), width - index, mixed)
