"""Alternates the contenders until every comparison has its pairs."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from halimede.benchmarks.plan import COMPARISONS, Comparison, Contender, Side, Workload
from halimede.benchmarks.results import Results
from halimede.measure.machine import foreign_cpu_seconds
from halimede.measure.processes import Failed
from halimede.measure.report import printable
from halimede.protocol.errors import LoadError, RequestError


class Measurer(Protocol):
    def missing(self, contender: Contender, workload: Workload) -> str | None: ...

    def measure(self, contender: Contender, workload: Workload, pair: int) -> float: ...

    def keep_only(self, sides: Sequence[Side]) -> None: ...


def select(names: Sequence[str]) -> list[Comparison]:
    """The comparisons with these names or in these groups, such as `llama-8` and `int8`. No names means all."""
    known = {each.name: {each.name, each.name.partition("-")[0]} for each in COMPARISONS}
    if unknown := set(names).difference(*known.values()):
        raise LoadError(f"--compare: {', '.join(sorted(unknown))} is not one of {', '.join(known)}")
    return [each for each in COMPARISONS if not names or known[each.name] & set(names)]


def run_rounds(
    arena: Measurer,
    comparisons: Sequence[Comparison],
    results: Results,
    save: Callable[[], None],
    *,
    pairs: int | None = None,
    seconds: float = math.inf,
) -> None:
    """Add pairs to the results, up to `pairs` each if that is given. No group of runs starts after `seconds`."""
    deadline = time.monotonic() + seconds
    for comparison in comparisons:
        results.notes.pop(comparison.name, None)
        if reason := next(filter(None, (arena.missing(*side) for side in comparison.sides)), None):
            results.notes[comparison.name] = f"skipped: {reason}"

    def done(comparison: Comparison) -> int:
        return len(results.figures(comparison))

    def is_due(comparison: Comparison) -> bool:
        wanted = pairs if pairs and comparison.pairs > 1 else results.wanted(comparison)  # some need only one
        return comparison.name not in results.notes and done(comparison) < wanted

    while (due := list(filter(is_due, comparisons))) and time.monotonic() < deadline:
        arena.keep_only([side for comparison in due for side in comparison.sides])
        group = _groups(due)[0]  # one group after another, so that few servers are up at once
        _run_group(arena, group, min(map(done, group)), results)
        save()


def _groups(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Comparisons that share a run go together, so that it is made once and close in time to all its opponents."""
    groups: list[list[Comparison]] = []
    for comparison in comparisons:
        for group in groups:
            if any(side in other.sides for other in group for side in comparison.sides):
                group.append(comparison)
                break
        else:
            groups.append([comparison])
    return groups


def _run_group(arena: Measurer, group: list[Comparison], pair: int, results: Results) -> None:
    sides = list(dict.fromkeys(side for comparison in group for side in comparison.sides))
    values: dict[Side, float] = {}
    disturbed: set[Side] = set()
    for side in reversed(sides) if pair % 2 else sides:
        users = [each for each in group if side in each.sides and each.name not in results.notes]
        if not users:
            continue
        began, foreign = time.monotonic(), foreign_cpu_seconds()
        try:
            values[side] = arena.measure(*side, pair)
            seconds = time.monotonic() - began
            outcome = f"{values[side]:.4g} {side[1].unit} ({seconds:.1f} s)"
            if foreign_cpu_seconds() - foreign > 0.1 + 0.15 * seconds:  # 15% of a core, beyond the clocks' ticks
                disturbed.add(side)
                outcome += ", while other programs ran"
        except (Failed, LoadError, RequestError, OSError) as error:
            outcome = f"failed: {side[0].label}: {printable(str(error))}"
            results.notes |= {each.name: outcome for each in users}
        print(f"pair {pair + 1}, {users[0].name}, {side[0].label}: {outcome}", file=sys.stderr, flush=True)
    for comparison in group:
        if comparison.name not in results.notes:
            results.pairs.setdefault(comparison.name, []).append([values[side] for side in comparison.sides])
            if comparison.noisy and disturbed.intersection(comparison.sides):
                results.disturbed[comparison.name] = results.disturbed.get(comparison.name, 0) + 1
