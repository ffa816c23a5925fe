"""A model on transformers' code. It is a replica's only rank, and holds all of that replica's devices."""

from collections.abc import Collection
from contextlib import ExitStack

import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.kernels.backend import Kernels
from halimede.protocol.cache import CacheGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities
from halimede.runner.loading.platform import Platform, choose_device, choose_platform
from halimede.runner.memory.device import DeviceMemory
from halimede.runner.model import CompiledModel, Model, Rank
from halimede.runner.step.batch import BatchLimits, BatchWriter
from halimede.runner.transformers_backend.forward import SAMPLED_ROWS, Baseline, Forward
from halimede.runner.transformers_backend.loading import load_module, spread
from halimede.runner.transformers_backend.own_cache import OwnCache, cache_works
from halimede.runner.transformers_backend.paged import Layer, Paged, Unsuited, trace

_BASELINE_TOKENS = 12


class TransformersModel(Model):
    """Its attention is ours, on the paged cache, where the code allows that. Otherwise it keeps its own cache."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, rank: Rank) -> None:
        if config.batch_invariant:
            raise LoadError("batch_invariant: only native families keep a fixed order of sums, and this is not one")
        several = config.tensor_parallel_size * config.pipeline_parallel_size > 1
        indices = list(plan_layout(config).devices.values()) if several else [rank.device_index]
        devices = [choose_device(config, index) for index in reversed(indices)][::-1]  # the first ends up current
        self.memory = {device: DeviceMemory(device) for device in devices if device.type != "cpu"}
        module = load_module(config, checkpoint, devices[0].type == "cpu")
        counts = spread(module, devices)
        if several:
            logger.info("Layers by device: {}", ", ".join(f"{n} on {d}" for n, d in zip(counts, devices, strict=True)))
        self.weight_bytes = sum(parameter.nbytes for parameter in module.parameters())
        self._config, self.checkpoint, self.rank, self.logit_rows = (
            config,
            checkpoint,
            rank,
            config.max_num_batched_tokens,
        )
        self._forward = Forward(module, devices[0], checkpoint.vocab_size)
        self._by_device: dict[torch.device, Kernels] = {}
        self._writers: dict[torch.device, BatchWriter] = {}
        self._layers: list[Layer] = []  # none, if it keeps its own cache
        with ExitStack() as self._resources, torch.no_grad():
            self.platform = self._open_kernels(devices[0])
            self.kernels, baseline = self._by_device[devices[0]], self._check()
            try:
                self._use_paged(trace(self._forward, baseline))
            except Unsuited as reason:
                self._use_own_cache(baseline, str(reason))
            self._resources = self._resources.pop_all()
        self.resumes = paged = bool(self._layers)
        self.capabilities = Capabilities(0, chunking=paged, prefix_reuse=paged, speculation=paged)

    @property
    def block_bytes(self) -> dict[torch.device, int]:
        return self._block_bytes

    def compile(self, blocks: int, hidden_layers: Collection[int] = (), graphs: bool = True) -> CompiledModel:
        if not self._layers:
            return OwnCache(self._forward, self._cache_works)
        return Paged(self._forward, self._layers, self._by_device, self._writers, blocks)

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
        for device in {layer.device for layer in layers} - self._by_device.keys():
            self._open_kernels(device)
        self._layers = [Layer(self._by_device[device].add_attention(core), device) for core, device in layers]
        self._block_bytes = {device: self._by_device[device].layout.block_bytes for _, device in layers}

    def _use_own_cache(self, baseline: Baseline, reason: str) -> None:
        module, self._cache_works = self._forward.model, cache_works(self._forward, baseline)
        how = (
            "with its own cache"
            if self._cache_works
            else "and, with no cache that works, reads each whole at every step"
        )
        logger.warning(
            "{} cannot use paged attention ({}). It runs requests one at a time {}, which is slower. Chunked prefill, "
            "prefix caching, speculation, swap_space and kv_cache_dtype have no effect.",
            type(module).__name__,
            reason,
            how,
        )
        # The blocks hold nothing. They make the scheduler admit only what a KV cache of the usual size would fit.
        settings = module.config.get_text_config()
        heads = getattr(settings, "num_attention_heads", 0) or 1
        width = getattr(settings, "hidden_size", 4096) * (getattr(settings, "num_key_value_heads", 0) or heads) // heads
        token_bytes = 2 * getattr(settings, "num_hidden_layers", 32) * width * module.dtype.itemsize
        self._block_bytes = {self.kernels.device: token_bytes * self._config.block_size}

    def _open_kernels(self, device: torch.device) -> Platform:
        # torch's threads do the matmuls here, and a second pool of spinning threads would fight them for the cores.
        config = self._config.model_copy(update={"threads": 1, "enforce_eager": True, "cpu_products": "float32"})
        tokens, full = config.max_num_batched_tokens, CacheGroup.full(config.block_size, self.checkpoint.max_model_len)
        platform = choose_platform(config, self._forward.model.dtype, device.index or 0)
        choose_device(config, self._forward.device.index or 0)  # the first stays the current one
        self._writers[device] = platform.writer(
            BatchLimits(tokens, min(tokens, config.max_num_seqs), (full,), SAMPLED_ROWS)
        )
        self._by_device[device] = platform.kernels(self._writers[device].batch)
        self._resources.callback(self._by_device[device].close)
        return platform
