"""Runs step plans on one rank: the model gives logits, and the sampler turns them into each chunk's result."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.kernels.sampling import SamplerOutput, TorchSampler
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.media import StepImage
from halimede.protocol.step import ChunkResult, StepPlan
from halimede.runner.batch import StagedWriter
from halimede.runner.cache import count_blocks
from halimede.runner.platform import limit_threads
from halimede.runner.sampling import result_of, step_rows
from halimede.runner.select import load_model
from halimede.runner.swap import HostBlocks, count_host_blocks


class ModelRunner:
    """An Executor. Every rank of a replica is given every plan; the one that samples has the results.

    On a CPU `submit` runs the step. On an accelerator it only queues it, and `collect` is the one wait.
    """

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        parallel: ParallelState = ParallelState(),  # noqa: B008 (it is frozen)
        communicator: Communicator | None = None,
        device_index: int = 0,
        promised: int = 0,
    ) -> None:
        """`promised` is the RAM that this process's other engines will take for their caches."""
        limit_threads(config)
        self.parallel = parallel
        self.model = model = load_model(config, checkpoint, parallel, communicator, device_index)
        self.kernels = model.kernels
        least: Callable[[int], int] = communicator.minimum if communicator else int
        try:
            blocks = min(
                count_blocks(config, checkpoint.max_model_len, size, model.rooms.get(device), promised)
                for device, size in model.block_bytes.items()
            )
            largest = max(model.block_bytes.values())
            self.capabilities, caches = model.start(least(blocks), least(count_host_blocks(config, largest)))
        except BaseException:
            model.close()
            raise
        self.footprint = model.platform.footprint(model.weight_bytes, largest, model.kernels.formats)
        self._host_blocks = [HostBlocks(cache) for cache in caches]
        self._results: deque[Callable[[], list[ChunkResult]]] = deque()

    def submit(self, plan: StepPlan) -> None:
        for blocks in self._host_blocks:
            blocks.move(plan)
        self._results.append(self._run(plan) if plan.chunks else list)

    def collect(self) -> list[ChunkResult]:
        return self._results.popleft()()

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        assert self.model.features
        self.model.features.encode(key, image["arrays"], done)

    def forget(self, keys: list[bytes]) -> None:
        if self.model.features:
            self.model.features.forget(keys)

    def close(self) -> None:
        self._host_blocks = []
        self.model.close()

    def _run(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        """Start a step. The function returned waits for its results."""
        chunks, writer = plan.chunks, self.model.writer
        indices, rows, bounds = step_rows(chunks if self.parallel.last else [])
        writer.batch.greedy = all(row.greedy for row in rows)
        sample = TorchSampler if isinstance(writer, StagedWriter) else self.kernels.sample
        parts: list[Iterable[SamplerOutput]] = []
        for logits in self.model.forward(plan, indices):
            if self.parallel.samples:
                parts.append(sample(logits, rows[: len(logits)]))
            del rows[: len(logits)]
        if not self.parallel.samples:
            return list
        if isinstance(writer, StagedWriter):
            places = {chunk.request_id: end - 1 for chunk, end in zip(chunks, bounds[1:], strict=True)}
            writer.drawn = torch.cat([part.tokens for part in cast(list[TorchSampler], parts)]), places
        # The caller may change a chunk's sequences before it collects.
        chunks = [replace(c, tokens=[*c.tokens], targets=[*c.targets]) if c.drafts or c.targets else c for c in chunks]
        failures, overflow = self.model.failures, self.model.platform.overflow

        def results() -> list[ChunkResult]:
            outputs = [one for part in parts for one in part]
            return [
                ChunkResult(error=failures[i])
                if i in failures
                else result_of(c, outputs[bounds[i] : bounds[i + 1]], overflow)
                for i, c in enumerate(chunks)
            ]

        return results
