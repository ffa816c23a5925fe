"""A histogram as Prometheus counts it, which can be added to and sent as JSON."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80),
    *(160, 640, 2560),
)
TOKENS = tuple(step * 10**power for power in range(7) for step in (1, 2, 5))


class Counts(TypedDict):
    bounds: Sequence[float]
    counts: list[int]  # up to each bound and above the one before, and then above all
    sum: float


class Histogram:
    """One thread adds to it."""

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self._bounds, self._edges = bounds, np.array(bounds)
        self._counts, self._sum = np.zeros(len(bounds) + 1, np.int64), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_all(self, values: np.ndarray) -> None:
        self._counts += np.bincount(self._edges.searchsorted(values), minlength=len(self._counts))
        self._sum += float(values.sum())

    def counts(self, *others: "Histogram") -> Counts:
        every = (self, *others)
        counts = np.sum([each._counts for each in every], axis=0).tolist()
        return {"bounds": self._bounds, "counts": counts, "sum": sum(each._sum for each in every)}
