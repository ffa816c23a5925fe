"""One rank's model with its draft, from their load to their end."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.kernels.memory import WeightMemory
from halimede.models.weights.files import weight_files
from halimede.protocol.errors import LoadError
from halimede.runner.loading.draft import load_draft
from halimede.runner.loading.in_place import overwrite
from halimede.runner.loading.native import NativeModel
from halimede.runner.loading.select import load_model
from halimede.runner.memory.parking import ParkedWeights
from halimede.runner.model import Model, Rank
from halimede.runner.offload.identity import describe_blocks, describe_weights

T = TypeVar("T")


class LoadedModels:
    """Every rank must make the same calls."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, rank: Rank, reused: WeightMemory | None = None
    ) -> None:
        self.parked: ParkedWeights | None = None
        weights = describe_weights(config, checkpoint)
        with ExitStack() as resources:
            self.model = model = resources.enter_context(closing(load_model(config, checkpoint, rank, reused)))
            self.shape, self.tapped, self.draft = load_draft(config, model)
            if self.draft:
                resources.callback(self.draft.model.close)
            if weights != describe_weights(config, checkpoint):
                raise LoadError(f"{checkpoint.weights_path}: its files changed while they were read")
            self._resources = resources.pop_all()
        self.identity = describe_blocks(weights, config, model)

    @classmethod
    def load_again(
        cls, config: EngineConfig, checkpoint: Checkpoint, rank: Rank, replacing: "LoadedModels | None"
    ) -> "LoadedModels":
        """It fails on all ranks or on none. What it is `replacing` gives its memory, and is spoilt either way."""
        if checkpoint.update:  # which only some nodes may see
            on_all_ranks(rank, lambda: weight_files(checkpoint.weights_path))
        reused = replacing.model.kernels.matrices.memory if replacing else None
        with ExitStack() as on_failure:
            loaded = on_all_ranks(
                rank, lambda: on_failure.enter_context(closing(cls(config, checkpoint, rank, reused)))
            )
            on_failure.pop_all()
        return loaded

    @property
    def models(self) -> list[Model]:
        return [self.model, self.draft.model] if self.draft else [self.model]

    @property
    def replaceable(self) -> bool:
        return isinstance(self.model, NativeModel) and self.parked is None

    def tune(self, config: EngineConfig) -> None:
        if self.model.platform.kind == "gpu":
            from halimede.runner.tuning.tune import tune  # it brings in Triton

            tune(config, self.model, self.draft.model if self.draft else None)

    def take_values(self, other: "LoadedModels") -> bool:
        """Of those that were replacing these. False if these cannot stand for them, on any rank."""
        ours, theirs = self.model, other.model
        assert isinstance(ours, NativeModel) and isinstance(theirs, NativeModel)
        taken = self.shape is None and overwrite(ours.decoder, theirs.decoder)
        self.identity = other.identity
        return bool(ours.rank.communicator.minimum(int(taken))) if ours.rank.communicator else taken

    def park(self) -> None:
        self.parked = self.parked or ParkedWeights([tensor for model in self.models for tensor in model.weights()])

    def unpark(self) -> None:
        if self.parked:
            self.parked.restore()
        self.parked = None

    def close(self) -> None:
        if self.parked:
            self.parked.close()
        self._resources.close()


def on_all_ranks(rank: Rank, work: Callable[[], T]) -> T:
    """If it fails on one, all raise LoadError. So none is left waiting in a later collective."""
    if rank.communicator is None:
        return work()
    try:
        result = work()
    except LoadError as error:
        rank.communicator.exchange(json.dumps(str(error)).encode())
        raise
    for problem in filter(None, map(json.loads, rank.communicator.exchange(b"null"))):
        raise LoadError(problem)
    return result
