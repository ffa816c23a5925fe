"""Goodput: the requests a second that meet latency targets, and the highest rate of arrivals at which nearly all do."""

import argparse
import math
from collections.abc import Callable, Mapping

from halimede.measure.load import Run
from halimede.measure.trace import Trace

ATTAINMENT = 0.9  # the share of requests that must meet the targets
PROBES = 6

Targets = Mapping[str, float]  # seconds, by a trace's name for the measure

_MEASURES = {"ttft": "FirstTokenTime", "tpot": "DecodeTime", "e2el": "GenerateTime"}  # vLLM's names


def target(text: str) -> tuple[str, float]:
    """An argument type, as in ttft:500."""
    name, _, value = text.partition(":")
    try:
        if name in _MEASURES and 0 < float(value) < math.inf:
            return _MEASURES[name], float(value) / 1000
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be ttft, tpot or e2el, a colon and milliseconds (got {text!r:.40})")


def meets(trace: Trace, targets: Targets) -> bool:
    measured = trace.metrics()
    return trace.error is None and all((measured[name] or 0) <= limit for name, limit in targets.items())


def goodput(run: Run, targets: Targets) -> dict[str, float]:
    good = sum(meets(trace, targets) for trace in run.traces)
    return {"met_share": good / run.total, "goodput": good / run.elapsed}


def highest_rate(run_at: Callable[[float], Run], capacity: float, targets: Targets) -> float:
    """Found by bisection, or 0. Above `capacity` a queue grows without end, however good a short run looks."""
    low, high, rate = 0.0, capacity, capacity
    for _ in range(PROBES):
        if goodput(run_at(rate), targets)["met_share"] >= ATTAINMENT:
            low = rate
        else:
            high = rate
        if low == capacity:
            break
        rate = (low + high) / 2
    return low
