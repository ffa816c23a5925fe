"""Runs step plans on one rank. It loads the model, plans the memory, compiles the step, and keeps steps in order."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.kv_transfer import read_transfer
from halimede.config.lora import lora_limits
from halimede.kernels import torch_threads
from halimede.kernels.memory import return_memory
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol import jobs
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import Job, JobDone, Residency, Result
from halimede.protocol.media import StepImage
from halimede.protocol.step import Capabilities, DraftShape, DraftTokens, Masks, StepPlan, StepResult
from halimede.runner.adapters import AdapterLoader
from halimede.runner.kv_transfer.mooncake import CacheLink, engine_class
from halimede.runner.loading.loaded import LoadedModels, on_all_ranks
from halimede.runner.loading.native import NativeModel
from halimede.runner.memory.plan import MemoryPlan, plan_memory
from halimede.runner.memory.swap import HostBlocks
from halimede.runner.model import Model, Rank
from halimede.runner.offload.worker import OffloadWorker
from halimede.runner.receiver import WeightReceiver
from halimede.runner.step.base import Step, Wait
from halimede.runner.step.compile import compile_step
from halimede.runner.step.generation import GenerationStep

_Jobs = dict[type, Callable[[Any, JobDone[Any]], None]]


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
        torch_threads.limit(config.threads)
        if transfer := read_transfer(config):
            engine_class(transfer)  # to fail before the weights are read
        self._config, self._checkpoint, self._host = config, checkpoint, host
        self._rank = Rank(parallel, communicator, device_index)
        self._results: deque[Wait] = deque()
        self._step: Step | None = None
        self._beside_step = ExitStack()
        self._step_jobs: _Jobs = {}
        self._loaded: LoadedModels | None = None
        self._loaded = loaded = LoadedModels(config, checkpoint, self._rank)
        model, draft = loaded.model, loaded.draft.model if loaded.draft else None
        self._device = model.kernels.device
        self._receiver = WeightReceiver(parallel, self._device)
        self._jobs: _Jobs = {
            Residency: self._change_residency,
            jobs.JoinTrainer: self._receiver.join,
            jobs.ReceiveTensors: self._receiver.receive,
        }
        try:
            loaded.tune(config)
            self._memory = plan_memory(config, model, draft, promised)
            self._compile(loaded)
        except BaseException:
            self.close()
            raise
        self.capabilities = _capabilities(self.step, loaded.shape, self._memory)
        weight_bytes, formats = sum(each.weight_bytes for each in loaded.models), model.kernels.matrices.formats
        self.footprint = model.platform.footprint(weight_bytes, self._memory.block_bytes, formats)

    @property
    def step(self) -> Step:
        assert self._step, "the runner is asleep"
        return self._step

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
        if start := self._step_jobs.get(type(job)) or self._jobs.get(type(job)):
            start(job, done)
        else:
            done("the engine is asleep" if self._jobs else "the engine is shutting down", [])

    def close(self) -> None:
        """Others may still refer to the runner, so it lets go of the model. A device's memory goes back at once."""
        self._jobs = {}
        self._receiver.close()
        self._unload()
        self._results.clear()
        if self._device.type != "cpu":
            return_memory(self._device)

    def _compile(self, loaded: LoadedModels) -> None:
        memory, slots = self._memory, min(self._config.max_num_seqs, self._memory.blocks)
        blocks = memory.blocks + memory.landing_blocks
        self._step = compile_step(loaded.model, loaded.draft, blocks, slots, tapped=loaded.tapped)
        self._host_blocks = [HostBlocks(cache) for cache in self._step.compiled.caches]
        self._offer_jobs(loaded)

    def _offer_jobs(self, loaded: LoadedModels) -> None:
        config, enter = self._config, self._beside_step.enter_context
        if transfer := read_transfer(config):
            link = enter(closing(CacheLink(transfer, self._host or transfer.host, self.step, self._memory.blocks)))
            self._step_jobs |= {jobs.DescribeCache: link.describe, jobs.ReceiveBlocks: link.receive}
        if limits := lora_limits(config, self._checkpoint):
            self._step_jobs[jobs.LoadAdapter] = enter(closing(AdapterLoader(self.model, limits.kept))).load
        if config.offloads:
            ranks = self._rank.parallel.tp_size * self._rank.parallel.pp_size
            worker = enter(closing(OffloadWorker(config, self.step.compiled.caches, loaded.identity, ranks)))
            self._step_jobs |= {jobs.FindPages: worker.find, jobs.FetchPages: worker.fetch}
            self._step_jobs |= {jobs.StorePages: worker.store, jobs.ClearPages: worker.clear}

    def _end_jobs(self) -> None:
        self._step_jobs = {}
        self._beside_step.close()

    def _drop_step(self) -> None:
        """With it go the KV cache and the graphs."""
        self._end_jobs()
        self._step, self._host_blocks = None, []

    def _unload(self) -> None:
        self._drop_step()
        if self._loaded:
            self._loaded.close()
        self._loaded = None

    def _change_residency(self, job: Residency, done: JobDone[int]) -> None:
        """Unlike other jobs it runs here and now, with no step in flight. A failed load leaves no weights."""
        problem = None
        try:
            self._end_jobs()
            if self._step and self.model.features:
                self.model.features.clear()
            self._place_weights(job)
            if job.cache and self._loaded and self._step:
                self._offer_jobs(self._loaded)
            elif job.cache and (loaded := self._loaded):
                return_memory(self._device)
                self._compile(loaded)
        except LoadError as error:
            problem = str(error)
        if problem or not job.cache:
            return_memory(self._device)
        done(problem, [])

    def _place_weights(self, job: Residency) -> None:
        stale = job.update != self._checkpoint.update
        self._checkpoint = replace(self._checkpoint, update=job.update)
        if not job.cache:
            self._drop_step()
        if job.weights == "none" or (stale and self._loaded and not self._loaded.replaceable):
            self._unload()
            return_memory(self._device)
        if job.weights != "none" and (stale or self._loaded is None):
            self._reload()
        if self._loaded:
            on_all_ranks(self._rank, self._loaded.park if job.weights == "host" else self._loaded.unpark)

    def _reload(self) -> None:
        try:
            new = LoadedModels.load_again(self._config, self._checkpoint, self._rank, self._loaded)
        except LoadError:
            self._unload()
            raise
        if self._loaded and self._loaded.take_values(new):
            new.close()
            return
        self._unload()
        self._loaded = new
        if self._device.type != "cpu" or self._config.tuning_seconds is not None:
            new.tune(self._config.model_copy(update={"tuning_seconds": 0}))  # which takes the start's choice again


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
