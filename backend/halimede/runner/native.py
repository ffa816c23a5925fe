"""One rank's part of a native family: recorded once on our kernels, and replayed at every step."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import DEVICE_SHARE, EngineConfig
from halimede.config.lora import lora_limits
from halimede.kernels.interface import Kernels, Rows, Runs
from halimede.models.cache import cache_groups
from halimede.models.llama import Llama
from halimede.models.mtp import MtpHead
from halimede.models.registry import family
from halimede.models.weights.opening import describe_source, open_weights
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.cache import CacheGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, StepPlan
from halimede.runner.batch import StagedWriter
from halimede.runner.cache import DeviceMemory, allocate_cache
from halimede.runner.model import Model, short_of_memory
from halimede.runner.platform import choose_platform
from halimede.runner.pooling import load_pooled_layers
from halimede.runner.rehearsal import rehearse
from halimede.runner.state import RunnerState

if TYPE_CHECKING:
    from halimede.kernels.gpu.backend import GpuKernels
    from halimede.runner.graphs import Graphs

# The head runs on this many rows at a time, since a row of logits is up to a megabyte.
_LOGIT_ROWS, _DEVICE_LOGIT_ROWS = 96, 256
_DEVICE_FREE_ROWS = 64  # an estimate: well below a GPU's ratio of FLOPs to bytes read


class NativeModel(Model):
    device_bytes = 0  # that it needs of an accelerator, apart from the KV cache
    hidden_runs: Runs | None = None  # where its blocks keep hidden states for an MTP head

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        parallel: ParallelState,
        communicator: Communicator | None,
        device_index: int,
        beside: Kernels | None = None,
        head_of: Llama | None = None,
    ) -> None:
        """A draft model is loaded `beside` its target's kernels, and shares their threads. It may be its MTP head."""
        replica = None if beside else communicator  # only some of the ranks have a draft
        self.checkpoint, self.parallel, self._communicator, self.failures = checkpoint, parallel, communicator, {}
        decoder_class, weights = family(checkpoint), open_weights(config, checkpoint)
        self.platform = platform = choose_platform(config, weights.dtype, device_index, replica, decoder_class.causal)
        memory = None if platform.device.type == "cpu" else DeviceMemory(platform.device)
        tokens, length = config.max_num_batched_tokens, checkpoint.max_model_len
        groups: tuple[CacheGroup, ...] = (CacheGroup.full(config.block_size, length),)
        if not beside:
            shape = decoder_class.config_class.read(checkpoint.text_config)
            groups = cache_groups(shape, config, length, platform.precision.cache.itemsize)
        self.causal = decoder_class.causal
        overrun = decoder_class.whole_image_tokens(checkpoint) if self.causal else length  # of a chunk, past the budget
        logit_rows = tokens + overrun if checkpoint.pooling else _DEVICE_LOGIT_ROWS if platform.queued else _LOGIT_ROWS
        sequences, axes = min(tokens, config.max_num_seqs), 1 if head_of else decoder_class.rope_axes
        self.writer = platform.writer(tokens + overrun, sequences, groups, logit_rows, axes)
        self.kernels = k = platform.kernels(self.writer.batch, beside)
        self._graphs: Graphs | None = None
        if not beside and (limits := lora_limits(config, checkpoint)):
            k.lora_room = limits.slots, limits.rank
        self.before_body: Callable[[], None] = lambda: None  # these two pass hidden states to an MTP head
        self.after_body: Callable[[torch.Tensor], None] = lambda hidden: None
        try:
            with short_of_memory("the weights", "raise tensor_parallel_size, or set quantization to int8 or int4"):
                parts = checkpoint, weights, k, parallel
                self.decoder = MtpHead(head_of, *parts) if head_of else decoder_class(*parts)
                if config.load_format != "dummy":
                    k.keep_weights(f"{describe_source(config, checkpoint)} {parallel}" + " MTP" * bool(head_of))
                self.decoder.load()
                k.loaded()
            if checkpoint.pooling and parallel.last:
                self.pooled_layers = load_pooled_layers(self.decoder, checkpoint.pooling)
            self.decoder.check_all_read()
            self.features, self.weight_bytes = self.decoder.features, k.weight_bytes
            self.block_bytes, self.rooms = {k.device: k.block_bytes}, {}
            if replica:  # every rank's weights are in memory before any measures what is left
                replica.minimum(0)
            with short_of_memory("the largest step", "lower max_num_batched_tokens, max_num_seqs or max_model_len"):
                if memory:
                    self.rooms[k.device] = memory.room(
                        config.gpu_memory_utilization or DEVICE_SHARE, self._rehearse, platform.graphed
                    )
                    self.device_bytes = memory.free_at_start - self.rooms[k.device][0]
        except BaseException:
            self.close()
            raise

    def start(self, blocks: int, host_blocks: int) -> tuple[Capabilities, list[torch.Tensor]]:
        with short_of_memory("the KV cache", "lower gpu_memory_utilization, num_blocks or kv_cache_memory_bytes"):
            self._record(blocks)
        if isinstance(self.writer, StagedWriter) and self.platform.graphed and self.causal:
            self._capture(self.writer)
        can = Capabilities(blocks, host_blocks, image_tokens=self.decoder.image_tokens)
        can = replace(can, whole_images=self.decoder.whole_images, groups=self.writer.batch.groups)
        if pooling := self.checkpoint.pooling:  # only the last token's state can be had without running the others
            can = replace(
                can, chunking=self.causal, prefix_reuse=self.causal and pooling.of_last_token, speculation=False
            )
        if self.platform.queued:
            can = replace(can, free_rows=_DEVICE_FREE_ROWS, depth=2)
        return can, [self.kernels.cache]

    def forward(self, plan: StepPlan, state: RunnerState, logits_indices: np.ndarray) -> Iterator[torch.Tensor]:
        if len(plan):
            if shape := self._graphs and self._graphs.shape_for(plan):
                cast(StagedWriter, self.writer).write(plan, state, *shape)
            else:
                self.writer.write(plan, state)
            if self.kernels.loras:
                self.writer.write_adapters(plan, state)
            self.decoder.begin_step(plan)
            self.before_body()
            self._hidden = self._graphs.run(shape) if self._graphs and shape else self._body()
            self.after_body(self._hidden)
        return self._logits(logits_indices)

    def close(self) -> None:
        self.kernels.close()
        if self.features:
            self.features.close()
        # A device's memory goes back now, not at some later collection. A rank among others ends with its process.
        if self.kernels.device.type != "cpu" and not self._communicator:
            self.kernels.cache = torch.empty(0, 0)
            self.kernels.loras.clear()
            for name in (
                "decoder",
                "features",
                "_graphs",
                "_body",
                "_head",
                "_hidden",
                "_rest",
                "before_body",
                "after_body",
            ):
                vars(self).pop(name, None)
            with contextlib.suppress(RuntimeError):  # a device that has failed refuses this too
                torch.get_device_module(self.kernels.device).empty_cache()

    def _record(self, blocks: int) -> None:
        """Make a cache of this size, and record the model's two parts on it."""
        k, parallel, communicator, config = self.kernels, self.parallel, self._communicator, self.decoder.config
        allocate_cache(k, blocks)
        hidden = self._buffer(0 if parallel.first else len(k.batch.token_ids), config.hidden_size)
        whole_rows = parallel.tp_size == 1 or self.checkpoint.pooling is not None
        logits = self._buffer(0 if whole_rows else len(k.batch.logits_indices), config.vocab_size)

        def reduce(rows: Rows) -> Rows:
            if communicator and parallel.tp_size > 1:
                k.all_reduce(rows, communicator)
            return rows

        def body() -> Rows:
            if communicator and not parallel.first:
                k.call(communicator.receive, k.wrap(hidden))
            # A device's graphs hold the body alone, so there the last layer stays in it.
            defer = parallel.last and self.decoder.can_defer and not self.platform.queued
            x = self.decoder.embed(reduce) if parallel.first else k.wrap(hidden)
            rows, *rest = self.decoder.forward(x, reduce, defer)
            if communicator and not parallel.last:
                k.call(communicator.send, rows)
            self._hidden, self._rest = rows, rest
            return rows

        def head() -> Rows:
            part = self.decoder.logits((self._hidden, *self._rest), reduce)
            if not communicator or whole_rows:
                return part
            whole = k.wrap(logits, picked=True)
            k.call(lambda part, whole: communicator.gather(part, whole if parallel.samples else None), part, whole)
            return whole

        self._body = k.record(body)
        if parallel.last:
            self._head = k.record(head)

    def _buffer(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=self.kernels.dtype, device=self.kernels.device)

    def _logits(self, indices: np.ndarray) -> Iterator[torch.Tensor]:
        most = self.kernels.batch.logits_indices.shape[0]
        for start in range(0, len(indices), most):
            self.writer.pick(indices[start : start + most])
            yield self._head()

    def _rehearse(self) -> None:
        self._record(1)
        rehearse(self, self.parallel, self._communicator)

    def _capture(self, writer: StagedWriter) -> None:
        from halimede.runner.graphs import Graphs  # it brings in Triton

        try:
            with short_of_memory("the graphs", "lower gpu_memory_utilization or max_num_seqs, or set enforce_eager"):
                self._graphs = Graphs(cast("GpuKernels", self.kernels), writer, self._body)
        except RuntimeError as error:
            raise LoadError(f"enforce_eager: set it, since capturing a graph failed: {error}") from error
