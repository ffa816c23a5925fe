"""Times work on a device as a step would meet it: replayed from a graph, with nothing of it in the L2 cache."""

import statistics
import time
from collections.abc import Callable

import torch

_SWEEP_BYTES = 256 << 20
_RUNS = 15


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    module = torch.get_device_module(device)
    work()
    if hasattr(module, "CUDAGraph"):
        graph = module.CUDAGraph()
        with module.graph(graph):
            work()
        work = graph.replay
    sweep = torch.zeros(_SWEEP_BYTES // 4, device=device)
    events = [(module.Event(enable_timing=True), module.Event(enable_timing=True)) for _ in range(_RUNS)]
    for before, after in events:
        sweep.sum()
        before.record()
        work()
        after.record()
    module.synchronize()
    return statistics.median(before.elapsed_time(after) for before, after in events) / 1000
