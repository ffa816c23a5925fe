"""Runs step plans on one rank. It loads the model, plans the memory, compiles the step, and keeps steps in order."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.kv_transfer import read_transfer
from halimede.config.lora import lora_limits
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.jobs import DescribeCache, Job, JobDone, LoadAdapter, ReceiveBlocks, Result
from halimede.protocol.media import StepImage
from halimede.protocol.step import Capabilities, DraftShape, DraftTokens, Masks, StepPlan, StepResult
from halimede.runner.adapters import AdapterLoader
from halimede.runner.kv_transfer.mooncake import CacheLink, engine_class
from halimede.runner.loading.draft import load_draft
from halimede.runner.loading.native import NativeModel
from halimede.runner.loading.platform import limit_threads
from halimede.runner.loading.select import load_model
from halimede.runner.memory.plan import MemoryPlan, plan_memory
from halimede.runner.memory.swap import HostBlocks
from halimede.runner.model import Model, Rank
from halimede.runner.step.base import Step, Wait
from halimede.runner.step.compile import compile_step
from halimede.runner.step.generation import GenerationStep


class ModelRunner:
    """An Executor. Every rank of a replica is given every plan; the one that samples has the results."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        parallel: ParallelState = ParallelState(),  # noqa: B008 (it is frozen)
        communicator: Communicator | None = None,
        device_index: int = 0,
        promised: int = 0,
        host: str | None = None,
    ) -> None:
        """`promised` is the RAM that this process's other engines will take. `host` is a further node's address."""
        limit_threads(config)
        if transfer := read_transfer(config):
            engine_class(transfer)  # to fail before the weights are read
        self._jobs: dict[type, Callable[[Any, JobDone[Any]], None]] = {}
        self._results: deque[Wait] = deque()
        with ExitStack() as resources:
            model = resources.enter_context(
                closing(load_model(config, checkpoint, Rank(parallel, communicator, device_index)))
            )
            shape, tapped, draft = load_draft(config, model)
            if draft:
                resources.callback(draft.model.close)
            if model.platform.kind == "gpu":
                from halimede.runner.tuning.tune import tune  # it brings in Triton

                tune(config, model, draft.model if draft else None)
            memory = plan_memory(config, model, draft.model if draft else None, promised)
            slots = min(config.max_num_seqs, memory.blocks)
            self.step = compile_step(model, draft, memory.blocks + memory.landing_blocks, slots, tapped=tapped)
            self._offer_jobs(config, memory, host, resources)
            self.capabilities = _capabilities(self.step, shape, memory)
            self._resources = resources.pop_all()
        weight_bytes = model.weight_bytes + (draft.model.weight_bytes if draft else 0)
        self.footprint = model.platform.footprint(weight_bytes, memory.block_bytes, model.kernels.matrices.formats)
        self._host_blocks = [HostBlocks(cache) for cache in self.step.compiled.caches]

    @property
    def model(self) -> Model:
        return self.step.model

    def submit(self, plan: StepPlan, masks: Masks | None = None) -> None:
        for blocks in self._host_blocks:
            blocks.move(plan)
        self._results.append(self.step.run(plan, masks))

    def collect(self) -> StepResult:
        return self._results.popleft()()

    def propose(self, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        assert isinstance(self.step, GenerationStep)
        return self.step.propose(plan, masks)

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        assert self.model.features
        self.model.features.encode(key, image["arrays"], done)

    def forget(self, keys: list[bytes]) -> None:
        if self.model.features:
            self.model.features.forget(keys)

    def begin(self, job: Job[Result], done: JobDone[Result]) -> None:
        if start := self._jobs.get(type(job)):
            start(job, done)
        else:
            done("the engine is shutting down", [])

    def close(self) -> None:
        """Others may still refer to the runner, so it lets go of the model. A device's memory goes back at once."""
        device = self.model.kernels.device
        self._resources.close()
        self._jobs, self._host_blocks = {}, []
        self._results.clear()
        del self.step
        if device.type != "cpu":
            gc.collect()
            with suppress(RuntimeError):  # a device that has failed refuses this too
                torch.get_device_module(device).empty_cache()

    def _offer_jobs(self, config: EngineConfig, memory: MemoryPlan, host: str | None, resources: ExitStack) -> None:
        if transfer := read_transfer(config):
            link = resources.enter_context(
                closing(CacheLink(transfer, host or transfer.host, self.step, memory.blocks))
            )
            self._jobs |= {DescribeCache: link.describe, ReceiveBlocks: link.receive}
        if limits := lora_limits(config, self.model.checkpoint):
            loader = resources.enter_context(closing(AdapterLoader(self.model, limits.kept)))
            self._jobs[LoadAdapter] = loader.load


def _capabilities(step: Step, draft: DraftShape | None, memory: MemoryPlan) -> Capabilities:
    can, batch = step.model.capabilities, step.model.kernels.batch
    if draft and step.model.platform.queued and step.feeds_itself and isinstance(step.model, NativeModel):
        # Otherwise the host must know the positions: for a recurrent state's checkpoints, or for an image model's RoPE.
        exact = batch.groups[-1].recurrent or len(batch.rope_positions) > 1 or step.model.decoder.features is not None
        draft = replace(draft, chains=True, runs_ahead=not exact)
    return replace(
        can,
        num_blocks=memory.blocks,
        host_blocks=memory.host_blocks if step.compiled.caches else 0,
        pending_tokens=step.feeds_itself,
        depth=can.depth if step.feeds_itself else 1,
        draft=draft,
    )
