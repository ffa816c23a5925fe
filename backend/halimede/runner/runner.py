"""Runs step plans on one rank: loads the model, sizes its KV cache, and keeps the steps in order."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, cast

import numpy as np

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.lora import lora_limits
from halimede.config.transfer import read_transfer
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.media import StepImage
from halimede.protocol.step import DraftTokens, JobDone, StepPlan, StepResult
from halimede.runner.adapters import AdapterLoader
from halimede.runner.cache import count_blocks
from halimede.runner.draft import DraftModel, load_draft
from halimede.runner.native import NativeModel
from halimede.runner.platform import limit_threads
from halimede.runner.pooling import stepper_class
from halimede.runner.select import load_model
from halimede.runner.steps import Sample, Wait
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
        host: str | None = None,
    ) -> None:
        """`promised` is the RAM that this process's other engines will take. `host` is a further node's address."""
        limit_threads(config)
        self.jobs: dict[str, Callable[[Any, Callable[[str | None, Any], None]], None]] = {}
        self._closing = ExitStack()
        if transfer := read_transfer(config):
            from halimede.runner import mooncake

            engine = mooncake.open_engine(transfer, host := host or transfer.host)
        self.parallel = parallel
        self.model = model = load_model(config, checkpoint, parallel, communicator, device_index)
        self.kernels = model.kernels
        self._draft: DraftModel | None = None
        least: Callable[[int], int] = communicator.minimum if communicator else int
        try:
            self._draft = load_draft(config, model, parallel, communicator)
            draft = self._draft.model if self._draft else None
            sizes, rooms = dict(model.block_bytes), dict(model.rooms)
            device, size = self.kernels.device, self.kernels.block_bytes
            landing = transfer.workers * mooncake.slot_blocks(transfer, size, parallel.tp_size) if transfer else 0
            if draft:
                sizes[device] = sizes.get(device, 0) + draft.kernels.block_bytes
            if device in rooms:
                taken = landing * size + (draft.device_bytes if draft else 0)
                rooms[device] = rooms[device][0] - taken, rooms[device][1] - taken
            draft_length = -least(-draft.checkpoint.max_model_len if draft else 0)  # and all have loaded by now
            blocks = min(
                count_blocks(config, model.writer.batch.groups, size, rooms.get(device), promised)
                for device, size in sizes.items()
            )
            host_blocks = count_host_blocks(config, max(model.block_bytes.values()))
            can, caches = model.start(least(blocks) + landing, least(host_blocks))
            can = replace(can, num_blocks=can.num_blocks - landing)
            if transfer and host:
                link = mooncake.CacheLink(transfer, engine, host, cast(NativeModel, model), can.num_blocks)
                self.jobs |= {
                    "describe_cache": self._closing.enter_context(closing(link)).describe,
                    "receive": link.receive,
                }
            if limits := lora_limits(config, checkpoint):
                loader = self._closing.enter_context(closing(AdapterLoader(self.kernels, limits.kept)))
                self.jobs["load_adapter"] = loader.load
            if draft:
                draft.start(can.num_blocks, 0)
            self._stepper = stepper_class(model)(
                model, min(config.max_num_seqs, can.num_blocks), parallel, communicator
            )
        except BaseException:
            self.close()
            raise
        feeds, draft_bytes = self._stepper.feeds_itself, draft.weight_bytes if draft else 0
        depth = can.depth if feeds else 1
        self.capabilities = replace(can, pending_tokens=feeds, depth=depth, draft_length=draft_length)
        weight_bytes = model.weight_bytes + draft_bytes
        self.footprint = model.platform.footprint(weight_bytes, max(sizes.values()), model.kernels.formats)
        self._host_blocks = [HostBlocks(cache) for cache in caches]
        self._results: deque[Wait] = deque()
        self._unsampled: Sample | None = None

    @property
    def awaits_masks(self) -> bool:
        return self._unsampled is not None

    def submit(self, plan: StepPlan) -> None:
        self._stepper.apply(plan)
        for blocks in self._host_blocks:
            blocks.move(plan)
        sample = self._stepper.start(self.model, plan)
        if self.parallel.samples and plan.masked:
            self._unsampled = sample
        else:
            self._results.append(sample(None))

    def constrain(self, masks: np.ndarray) -> None:
        sample, self._unsampled = self._unsampled, None
        assert sample
        self._results.append(sample(masks))

    def collect(self) -> StepResult:
        return self._results.popleft()()

    def propose(self, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        self._stepper.apply(plan)
        return self._draft.propose(self._stepper, plan, masks) if self._draft else DraftTokens([], [])

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        assert self.model.features
        self.model.features.encode(key, image["arrays"], done)

    def forget(self, keys: list[bytes]) -> None:
        if self.model.features:
            self.model.features.forget(keys)

    def begin(self, job: str, arguments: Any, done: JobDone) -> None:
        if (start := self.jobs.get(job)) is None:
            return done("the engine is shutting down", [None])
        start(arguments, lambda error, result: done(error, [result]))

    def close(self) -> None:
        self._closing.close()
        self.jobs = {}
        self._host_blocks, self._unsampled = [], None
        vars(self).pop("_stepper", None)
        draft, self._draft = self._draft, None
        if draft:
            draft.model.close()
        self.model.close()
