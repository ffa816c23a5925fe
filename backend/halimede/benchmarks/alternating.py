"""Times several contenders in turn, for the benchmarks that stand apart from `make bench`."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from prettytable import PrettyTable


def compare(sides: Mapping[str, Callable[[], int]], targets: Sequence[tuple[str, str, float]], runs: int) -> bool:
    """Each side gives a count of the work that it did. A target is two sides, and the least ratio of their rates."""

    def rate(run: Callable[[], int]) -> float:
        began = time.perf_counter()
        return run() / (time.perf_counter() - began)

    rounds = np.array([[rate(run) for run in sides.values()] for _ in range(runs + 1)])[1:]  # the first warms up
    rates, table, met = dict(zip(sides, rounds.T, strict=True)), PrettyTable(["ours", "against", "ratio", "target"]), []
    for ours, theirs, least in targets:
        met.append(np.median(ratios := rates[ours] / rates[theirs]) >= least)
        verdict = f">= {least}: {'met' if met[-1] else 'MISSED'}" if least else ""
        table.add_row([*(f"{name}: {spread(rates[name])}" for name in (ours, theirs)), spread(ratios), verdict])
    print(table)
    return all(met)


def spread(values: np.ndarray) -> str:
    return f"{np.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"
