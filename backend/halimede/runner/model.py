"""A loaded model, as the runner sees it. There are two kinds: a native family, and transformers' code."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.interface import Kernels
from halimede.models.layers import Dense
from halimede.models.vision.features import FeatureCache
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, StepPlan
from halimede.runner.batch import BatchWriter
from halimede.runner.platform import Platform
from halimede.runner.state import RunnerState


class Model(ABC):
    """Its constructor loads the weights. The runner then sizes the KV cache, and calls `start`."""

    checkpoint: Checkpoint
    platform: Platform
    kernels: Kernels  # those that sample
    writer: BatchWriter
    weight_bytes: int
    block_bytes: dict[torch.device, int]  # of one KV block, on each device that holds a part of it
    rooms: dict[torch.device, tuple[int, int]]  # from DeviceMemory.room, for each accelerator
    features: FeatureCache | None = None
    pooled_layers: Sequence[Dense] = ()  # of a pooling model, on the rank that has the results
    causal = True  # else every chunk is a whole prompt
    speculates = True  # it can check draft tokens
    failures: dict[int, str]  # of the last step, by row of logits: those that failed alone

    @abstractmethod
    def start(self, blocks: int, host_blocks: int) -> tuple[Capabilities, list[torch.Tensor]]:
        """Make a KV cache of this size. Gives what the model can do, and the tensors that hold the blocks."""

    @abstractmethod
    def forward(self, plan: StepPlan, state: RunnerState, logits_indices: np.ndarray) -> Iterator[torch.Tensor]:
        """Start a step's layers, if it has any chunk. These rows' logits follow in lots, each valid until the next."""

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
