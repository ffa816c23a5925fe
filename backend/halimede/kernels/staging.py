"""Moves small tensors to and from a device without waiting for it.

A copy from ordinary memory waits for all the work that is queued, so these go through pinned memory. torch keeps a
pinned buffer from reuse until its copy has ended.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike


def select_device(device: torch.device) -> None:
    """A thread calls this before it touches a device, or it would also make a context on device 0."""
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).set_device(device.index)


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> torch.Tensor:
    host = torch.from_numpy(np.array(values, dtype, order="C"))
    return host.to(device) if device.type in ("cpu", "meta") else host.pin_memory().to(device, non_blocking=True)


def download(*tensors: torch.Tensor) -> Callable[[], list[np.ndarray]]:
    """Start copying. The function returned waits for these copies, not for later work, and gives each as an array."""
    device = tensors[0].device
    if device.type in ("cpu", "meta"):
        return lambda: [tensor.numpy() for tensor in tensors]
    copies = [torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True) for t in tensors]
    module = torch.get_device_module(device)
    done = module.Event()
    done.record(module.current_stream(device))

    def wait() -> list[np.ndarray]:
        done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait
