"""The torch.distributed group in which a trainer, as rank 0, broadcasts weights. It is apart from any other group."""

import socket
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

TIMEOUT = timedelta(minutes=5)  # for the others to join, and for each tensor


class TrainerGroup:
    def __init__(self, store: dist.Store, trainer: str, rank: int, size: int, device: torch.device) -> None:
        """`trainer` is its address. It is NCCL on a CUDA device, and gloo on the host."""
        self.device, store = device, dist.PrefixStore("weights", store)
        if device.type == "cuda":
            self._group: Any = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
            return
        gloo = cast(Any, dist.ProcessGroupGloo)
        options = gloo._Options()
        options._timeout, options._devices = TIMEOUT, [gloo.create_device(hostname=_address_towards(trainer))]
        self._group = gloo(store, rank, size, options)

    def broadcast(self, tensor: torch.Tensor) -> None:
        """It is contiguous, and on `device`. Its bytes are sent, since not every type is known to the back ends."""
        self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait(TIMEOUT)


def _address_towards(peer: str) -> str:
    """Left alone, gloo listens on the address of the host's name, which may be public."""
    family, _, _, _, address = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # this sends nothing
        return probe.getsockname()[0]
