"""A model on transformers' code. It is a replica's only rank, and holds all of that replica's devices."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import DEVICE_SHARE, EngineConfig
from halimede.config.layout import plan_layout
from halimede.kernels.interface import Kernels
from halimede.protocol.cache import CacheGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, StepPlan
from halimede.runner.batch import BatchWriter
from halimede.runner.cache import DeviceMemory, allocate_cache
from halimede.runner.model import Model
from halimede.runner.platform import Platform, choose_device, choose_platform
from halimede.runner.state import RunnerState
from halimede.runner.transformers_backend.forward import Baseline, Forward
from halimede.runner.transformers_backend.loading import load_module, spread
from halimede.runner.transformers_backend.own_cache import OwnCache
from halimede.runner.transformers_backend.paged import Layer, Paged, Unsuited, trace

_SAMPLED_ROWS = 96
_BASELINE_TOKENS = 12


class TransformersModel(Model):
    """Its attention is ours, on the paged cache, where the code allows that. Otherwise it keeps its own cache."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, device_index: int) -> None:
        if config.batch_invariant:
            raise LoadError("batch_invariant: only native families keep a fixed order of sums, and this is not one")
        several = config.tensor_parallel_size * config.pipeline_parallel_size > 1
        indices = list(plan_layout(config).devices.values()) if several else [device_index]
        devices = [choose_device(config, index) for index in reversed(indices)][::-1]  # the first ends up current
        memory = {device: DeviceMemory(device) for device in devices if device.type != "cpu"}
        module = load_module(config, checkpoint, devices[0].type == "cpu")
        counts = spread(module, devices)
        if several:
            logger.info("Layers by device: {}", ", ".join(f"{n} on {d}" for n, d in zip(counts, devices, strict=True)))
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        self._config, self.checkpoint, self.failures = config, checkpoint, {}
        self._forward = Forward(module, devices[0], checkpoint.vocab_size)
        self._by_device: dict[torch.device, Kernels] = {}
        self._writers: list[BatchWriter] = []
        self.own_cache: OwnCache | None = None
        with ExitStack() as self._resources, torch.no_grad():
            self.platform = self._open_kernels(devices[0])
            self.kernels, self.writer = self._by_device[devices[0]], self._writers[0]
            baseline, share = self._check(), config.gpu_memory_utilization or DEVICE_SHARE
            self.rooms = {device: each.room(share, self._largest_step, graphs=False) for device, each in memory.items()}
            try:
                self._use_paged(trace(self._forward, baseline))
            except Unsuited as reason:
                self._use_own_cache(baseline, str(reason))
                self.speculates = False
            self._resources = self._resources.pop_all()

    def start(self, blocks: int, host_blocks: int) -> tuple[Capabilities, list[torch.Tensor]]:
        if self.own_cache:
            return Capabilities(blocks, chunking=False, prefix_reuse=False, speculation=False), []
        for k in self._by_device.values():
            allocate_cache(k, blocks)
        self._paged = Paged(self._forward, self._layers, self._by_device)
        return Capabilities(blocks, host_blocks), [k.cache for k in self._by_device.values()]

    def forward(self, plan: StepPlan, state: RunnerState, logits_indices: np.ndarray) -> Iterator[torch.Tensor]:
        if self.own_cache:
            self.own_cache.release(plan.released)
        if not len(plan):
            return iter(())
        slots, positions = plan.token_rows()
        tokens, rows = state.read_tokens(slots, positions)()[0].tolist(), logits_indices.tolist()
        with torch.no_grad():
            if self.own_cache:
                logits, self.failures = self.own_cache.step(plan, tokens, rows)
            else:
                for writer in self._writers:
                    writer.write(plan, state)
                logits = self._paged.logits(tokens, positions.tolist(), rows)
        return iter(logits.split(_SAMPLED_ROWS))

    def close(self) -> None:
        self._resources.close()

    def _check(self) -> Baseline:
        forward, checkpoint = self._forward, self.checkpoint
        try:
            baseline = Baseline(forward, min(_BASELINE_TOKENS, checkpoint.max_model_len))
        except Exception as error:  # this runs the model's code, which may raise anything
            raise checkpoint.refusal(f"it failed on a trial prompt: {type(error).__name__}: {error}") from error
        if not baseline.logits.isfinite().all():
            raise checkpoint.refusal(f"on a trial prompt, {self.platform.overflow}")
        if not baseline.causal:
            raise checkpoint.refusal("its logits depend on later tokens, so it is not a decoder-only language model")
        try:
            forward(baseline.tokens[:1], [checkpoint.max_model_len - 1], [0])
        except (IndexError, RuntimeError) as error:
            name = type(forward.model).__name__
            raise LoadError(f"max_model_len: {name} cannot reach {checkpoint.max_model_len} tokens: {error}") from None
        return baseline

    def _use_paged(self, layers: list[Layer]) -> None:
        logger.info(
            "{} runs on transformers' code, with paged attention and batching", type(self._forward.model).__name__
        )
        for core, device in layers:
            if device not in self._by_device:
                self._open_kernels(device)
            self._by_device[device].reserve(core)
        self._layers = layers
        self.block_bytes = {device: k.block_bytes for device, k in self._by_device.items() if k.block_bytes}

    def _use_own_cache(self, baseline: Baseline, reason: str) -> None:
        module, self.own_cache = self._forward.model, OwnCache(self._forward, baseline)
        caches = self.own_cache.caches
        how = "with its own cache" if caches else "and, with no cache that works, reads each whole at every step"
        logger.warning(
            "{} cannot use paged attention ({}). It runs requests one at a time {}, which is slower. Chunked prefill, "
            "prefix caching, speculation, swap_space and kv_cache_dtype have no effect.",
            *(type(module).__name__, reason, how),
        )
        # The blocks hold nothing. They make the scheduler admit only what a KV cache of the usual size would fit.
        settings = module.config.get_text_config()
        heads = getattr(settings, "num_attention_heads", 0) or 1
        width = getattr(settings, "hidden_size", 4096) * (getattr(settings, "num_key_value_heads", 0) or heads) // heads
        token_bytes = 2 * getattr(settings, "num_hidden_layers", 32) * width * module.dtype.itemsize
        self.block_bytes = {self.kernels.device: token_bytes * self._config.block_size}

    def _largest_step(self) -> None:
        rows = range(min(self._config.max_num_batched_tokens, self.checkpoint.max_model_len))
        self._forward([0] * len(rows), rows, rows)

    def _open_kernels(self, device: torch.device) -> Platform:
        # torch's threads do the matmuls here, and a second pool of spinning threads would fight them for the cores.
        config = self._config.model_copy(update={"threads": 1, "enforce_eager": True})
        tokens, full = config.max_num_batched_tokens, CacheGroup.full(config.block_size, self.checkpoint.max_model_len)
        platform = choose_platform(config, self._forward.model.dtype, device.index or 0)
        choose_device(config, self._forward.device.index or 0)  # the first stays the current one
        writer = platform.writer(tokens, min(tokens, config.max_num_seqs), (full,), _SAMPLED_ROWS)
        self._writers.append(writer)
        self._by_device[device] = platform.kernels(writer.batch)
        self._resources.callback(self._by_device[device].close)
        return platform
