"""A loaded model, as the runner sees it. There are two kinds: a native family, and transformers' code."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch

from halimede.kernels.interface import Kernels
from halimede.models.vision.features import FeatureCache
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, StepPlan
from halimede.runner.batch import BatchWriter
from halimede.runner.platform import Platform


class Model(ABC):
    """Its constructor loads the weights. The runner then sizes the KV cache, and calls `start`."""

    platform: Platform
    kernels: Kernels  # those that sample
    writer: BatchWriter
    weight_bytes: int
    block_bytes: dict[torch.device, int]  # of one KV block, on each device that holds a part of it
    rooms: dict[torch.device, tuple[int, int]]  # from DeviceMemory.room, for each accelerator
    features: FeatureCache | None = None
    failures: dict[int, str]  # of the last step, by the chunk's index: those that failed alone

    @abstractmethod
    def start(self, blocks: int, host_blocks: int) -> tuple[Capabilities, list[torch.Tensor]]:
        """Make a KV cache of this size. Gives what the model can do, and the tensors that hold the blocks."""

    @abstractmethod
    def forward(self, plan: StepPlan, logits_indices: Sequence[int]) -> Iterator[torch.Tensor]:
        """Run a step, and give the logits of these rows, some at a time. Each lot is valid until the next is taken."""

    @abstractmethod
    def close(self) -> None: ...


@contextlib.contextmanager
def short_of_memory(needing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's own class derives from it, and plug-ins raise it bare
        if "out of memory" not in str(error).lower():
            raise
        raise LoadError(f"the device has too little memory for {needing}: {advice} ({str(error)[:300]})") from None
