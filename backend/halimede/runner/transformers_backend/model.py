"""A model on transformers' code. It is a replica's only rank, and holds all of that replica's devices."""

from contextlib import ExitStack
from functools import cache

import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.config.quantization import stored_quantization
from halimede.kernels.backend import Kernels
from halimede.models.weights.opening import open_weights
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import Capabilities
from halimede.runner.loading.platform import Platform, choose_device, choose_platform
from halimede.runner.memory.device import DeviceMemory
from halimede.runner.model import NO_TAPS, CompiledModel, Model, Rank, Taps
from halimede.runner.step.batch import BatchLimits, BatchWriter
from halimede.runner.transformers_backend.forward import SAMPLED_ROWS, Baseline, Forward, check_forward
from halimede.runner.transformers_backend.loading import load_module, model_code, spread, widen
from halimede.runner.transformers_backend.matrices import Matrices
from halimede.runner.transformers_backend.own_cache import OwnCache, cache_works, usual_token_bytes
from halimede.runner.transformers_backend.packed import Calls
from halimede.runner.transformers_backend.paged import Layer, Paged, Unsuited, trace


class TransformersModel(Model):
    """Its attention is ours, on the paged cache, where the code allows that. Otherwise it keeps its own cache."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, rank: Rank) -> None:
        several = config.ranks > 1
        indices = list(plan_layout(config).devices.values()) if several else [rank.device_index]
        devices = [choose_device(config, index) for index in reversed(indices)][::-1]  # the first ends up current
        self.memory = {device: DeviceMemory(device) for device in devices if device.type != "cpu"}
        self._config, self.checkpoint, self.rank = config, checkpoint, rank
        self.logit_rows, self._device = config.max_num_batched_tokens, devices[0]
        self._by_device: dict[torch.device, Kernels] = {}
        self._writers: dict[torch.device, BatchWriter] = {}
        self._layers: list[Layer] = []  # none, if it keeps its own cache
        matrices = Matrices(open_weights(config, checkpoint), checkpoint)
        self._stored_dtype = matrices.weights.dtype
        with ExitStack() as self._resources, torch.no_grad():
            self.platform = self._open_kernels(devices[0])
            self.kernels = self._by_device[devices[0]]
            self._forward = self._load(matrices, devices)
            baseline = check_forward(self._forward, checkpoint, self.platform.overflow)
            try:
                self._use_paged(trace(self._forward, baseline))
            except Unsuited as reason:
                self._use_own_cache(baseline, str(reason))
            self._resources = self._resources.pop_all()
        self.weight_bytes = sum(parameter.nbytes for parameter in self._forward.model.parameters())
        self.weight_bytes += sum(kernels.matrices.memory.bytes for kernels in self._by_device.values())
        self.resumes = paged = bool(self._layers)
        self.capabilities = Capabilities(0, chunking=paged, prefix_reuse=paged, speculation=paged)

    @property
    def block_bytes(self) -> dict[torch.device, int]:
        return self._block_bytes

    def compile(self, blocks: int, taps: Taps = NO_TAPS, graphs: bool = True) -> CompiledModel:
        if not self._layers:
            return OwnCache(self._forward, self._cache_works)
        return Paged(self._forward, self._layers, self._by_device, self._writers, blocks)

    def weights(self) -> list[torch.Tensor]:
        """On a CPU, the parameters that are left are small, or are mapped from their file."""
        own = [parameter.data for parameter in self._forward.model.parameters() if parameter.device.type != "cpu"]
        return own + [tensor for kernels in self._by_device.values() for tensor in kernels.matrices.memory.taken]

    def close(self) -> None:
        self._resources.close()

    def _load(self, matrices: Matrices, devices: list[torch.device]) -> Forward:
        """Matrices go to our kernels if they are quantized, and on a CPU, where torch's products are slower."""
        config, checkpoint, precision = self._config, self.checkpoint, self.platform.precision
        module = load_module(config, checkpoint, matrices, precision.weights)
        counts = spread(module, devices)
        if len(devices) > 1:
            logger.info("Layers by device: {}", ", ".join(f"{n} on {d}" for n, d in zip(counts, devices, strict=True)))
        quantized = bool(config.quantization or stored_quantization(checkpoint))
        with model_code(checkpoint):
            if quantized or self.platform.kind == "cpu":
                matrices.replace(module, cache(lambda device: Calls(self._kernels_on(device))))
            if self.kernels.dtype == torch.float32:
                widen(module)
        coarse = precision.bfloat16_products or (quantized and self.platform.kind != "reference")
        return Forward(module, devices[0], checkpoint.vocab_size, torch.bfloat16 if coarse else self.kernels.dtype)

    def _kernels_on(self, device: torch.device) -> Kernels:
        if device not in self._by_device:
            self._open_kernels(device)
        return self._by_device[device]

    def _use_paged(self, layers: list[Layer]) -> None:
        logger.info(
            "{} runs on transformers' code, with paged attention and batching", type(self._forward.model).__name__
        )
        self._layers = [Layer(self._kernels_on(device).add_attention(core), device) for core, device in layers]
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
            "prefix caching, speculation, swap_space, cache tiers and kv_cache_dtype have no effect.",
            type(module).__name__,
            reason,
            how,
        )
        # The blocks hold nothing. They make the scheduler admit only what a KV cache of the usual size would fit.
        self._block_bytes = {
            self.kernels.device: usual_token_bytes(module, self.kernels.dtype) * self._config.block_size
        }

    def _open_kernels(self, device: torch.device) -> Platform:
        config = self._config.model_copy(update={"enforce_eager": True})
        tokens, full = config.max_num_batched_tokens, CacheGroup.full(config.block_size, self.checkpoint.max_model_len)
        platform = choose_platform(config, self._stored_dtype, device.index or 0)
        choose_device(config, self._device.index or 0)  # the first stays the current one
        self._writers[device] = platform.writer(
            BatchLimits(tokens, min(tokens, config.max_num_seqs), (full,), SAMPLED_ROWS)
        )
        self._by_device[device] = platform.kernels(self._writers[device].batch)
        self._resources.callback(self._by_device[device].close)
        return platform
