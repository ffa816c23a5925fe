"""What the device can move and multiply. The targets are an H100's, and are scaled by these on any other card."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

_H100_BANDWIDTH, _H100_FLOPS = 3.0e12, 790e12


class Limits(NamedTuple):
    name: str
    bandwidth: float  # bytes a second
    flops: float

    def speed(self, computing: bool) -> float:
        """As a share of an H100's, for work that waits on arithmetic or else on memory."""
        if self.name == "NVIDIA H100 80GB HBM3":
            return 1
        return self.flops / _H100_FLOPS if computing else self.bandwidth / _H100_BANDWIDTH


def measure_limits(name: str, device: torch.device, dtype: str) -> Limits:
    side = 128 if device.type == "cpu" else 8192
    memory = torch.ones(2, 4 * side * side, device=device)  # 2 GiB: far beyond any cache
    square = torch.randn(side, side, dtype=getattr(torch, dtype), device=device)
    moving = min(_best(memory.sum, device), _best(lambda: memory[0].copy_(memory[1]), device))
    return Limits(name, memory.nbytes / moving, 2 * side**3 / _best(lambda: square @ square, device))


def _best(work: Callable[[], object], device: torch.device) -> float:
    """Seconds for one call, from the quickest of several runs of ten."""
    module, times = torch.get_device_module(device), []
    for _ in range(5):
        module.synchronize()
        began = time.perf_counter()
        for _ in range(10):
            work()
        module.synchronize()
        times.append((time.perf_counter() - began) / 10)
    return min(times)
