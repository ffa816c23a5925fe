"""A loaded model, as the runner sees it. There are two kinds: a native family, and transformers' code."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.backend import Kernels
from halimede.kernels.ops import Ops
from halimede.kernels.sampling import SamplerOutput
from halimede.models.layers import Dense
from halimede.models.vision.features import FeatureCache
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, StepPlan
from halimede.runner.loading.platform import Platform
from halimede.runner.memory.device import DeviceMemory
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState


@dataclass(frozen=True)
class Rank:
    parallel: ParallelState
    communicator: Communicator | None
    device_index: int


class Taps(NamedTuple):
    """The hidden states that a step gives beside its logits. Every rank has the same `layers`."""

    layers: Sequence[int] = ()  # whose inputs they are. That of the layer after the last is the last one's output
    combine: Callable[[Ops[Any], list[Any]], Any] | None = None  # makes one of them, on a rank that wants any


NO_TAPS = Taps()


class ModelOutput(NamedTuple):
    logits: Iterator[torch.Tensor]  # a few picks at a time, each valid until the next. Taking them runs the head
    hidden_states: Sequence[torch.Tensor] = ()  # every token's, as `Taps` asked
    failures: Mapping[int, str] = {}  # by pick: those that failed alone
    sampled: SamplerOutput | None = None  # of all the picks, if the step did that too


class CompiledModel(ABC):
    """A model with its KV cache."""

    caches: list[torch.Tensor]  # [blocks, bytes], on each device

    @abstractmethod
    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        """Starts a step's layers, if it has any chunk."""


class Model(ABC):
    checkpoint: Checkpoint
    rank: Rank
    platform: Platform
    kernels: Kernels  # those that sample
    capabilities: Capabilities  # with no blocks yet
    memory: dict[torch.device, DeviceMemory]  # of each accelerator that it uses
    weight_bytes: int
    logit_rows: int  # the most that it holds at once
    resumes: bool  # a chunk can start at any position, as the cache is ours and tokens see only earlier ones
    features: FeatureCache | None = None
    pooled_layers: Sequence[Dense] = ()  # of a pooling model, on the rank that has the results
    adapted_layers: dict[int, Sequence[Dense]]  # the same under each slot's adapter

    @property
    @abstractmethod
    def block_bytes(self) -> dict[torch.device, int]:
        """Of one KV block, on each device that holds a part of it."""

    @abstractmethod
    def compile(self, blocks: int, taps: Taps = NO_TAPS, graphs: bool = True) -> CompiledModel: ...

    def weights(self) -> list[torch.Tensor]:
        """The tensors that take nearly all of its memory."""
        return self.kernels.matrices.memory.taken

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
