"""What measuring a candidate showed, and which candidates that chooses."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from halimede.kernels.gpu.choice import Size


class Outcome(Struct, omit_defaults=True):
    """Of one candidate at one size. With neither a fault nor bits, time ran out while it was being checked."""

    fault: str = ""
    wrong: bool = False  # the fault is in its results
    bits: str = ""  # a digest of its results for rows that every size is given
    seconds: float | None = None


Outcomes = dict[str, dict[str, Outcome]]
"""Of one case: by size, and by candidate."""


def choose(order: Mapping[Size, Sequence[str]], outcomes: Outcomes, invariant: bool) -> dict[Size, str]:
    """The fastest that passed, and else the first that is not known to fail."""
    if invariant:
        return _with_the_same_bits(order, outcomes)
    chosen = {}
    for size, names in order.items():
        known = outcomes.get(str(size), {})
        passed = [name for name in names if name in known and known[name].bits]
        untried = [name for name in names if name not in known]
        chosen[size] = _fastest(passed, known) if passed else [*untried, names[-1]][0]
    return chosen


def _with_the_same_bits(order: Mapping[Size, Sequence[str]], outcomes: Outcomes) -> dict[Size, str]:
    """Only candidates whose bits were seen to agree are mixed. A size costs its time over the least there."""
    best, least = {size: names[-1] for size, names in order.items()}, float("inf")
    by_size = {size: outcomes.get(str(size), {}) for size in order}
    for bits in sorted({outcome.bits for known in by_size.values() for outcome in known.values()} - {""}):
        chosen, cost = {}, 0.0
        for size, known in by_size.items():
            if agreeing := [name for name in order[size] if name in known and known[name].bits == bits]:
                chosen[size] = _fastest(agreeing, known)
                cost += _seconds(known[chosen[size]]) / min(map(_seconds, known.values()))
        if len(chosen) == len(order) and cost < least:
            best, least = chosen, cost
    return best


def _fastest(names: Sequence[str], known: Mapping[str, Outcome]) -> str:
    return min(names, key=lambda name: _seconds(known[name]))


def _seconds(outcome: Outcome) -> float:
    return outcome.seconds or 1e6
