"""Runs step plans on a transformers model."""

from collections import deque
from contextlib import ExitStack
from itertools import accumulate, islice

import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.kernels.interface import Kernels
from halimede.kernels.sampling import Choice, Chosen
from halimede.parallel.group import Place
from halimede.protocol.errors import LoadError
from halimede.protocol.step import Capabilities, Chunk, ChunkResult, StepPlan
from halimede.runner.backend import choose_backend, choose_device, limit_threads
from halimede.runner.batch import BatchWriter
from halimede.runner.cache import DeviceMemory, allocate_cache, count_blocks
from halimede.runner.choices import choices_of, result_of
from halimede.runner.general.forward import Forward, Trial
from halimede.runner.general.loading import load_model, spread
from halimede.runner.general.own_cache import OwnCache
from halimede.runner.general.paged import Layer, Paged, Unsuited, trace
from halimede.runner.swap import HostBlocks, count_host_blocks

_SAMPLED_ROWS = 96
_TRIAL_TOKENS = 12


class GeneralRunner:
    """An Executor. It is a replica's only rank, and holds all of that replica's devices."""

    place = Place()

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, device_index: int = 0, promised: int = 0) -> None:
        self._promised = promised
        several = config.tensor_parallel_size * config.pipeline_parallel_size > 1
        indices = list(plan_layout(config).devices.values()) if several else [device_index]
        devices = [choose_device(config, index) for index in reversed(indices)][::-1]  # the first ends up current
        limit_threads(config)
        self._memory = {device: DeviceMemory(device) for device in devices if device.type != "cpu"}
        model = load_model(config, checkpoint, devices[0].type == "cpu")
        counts = spread(model, devices)
        if several:
            logger.info("Layers by device: {}", ", ".join(f"{n} on {d}" for n, d in zip(counts, devices, strict=True)))
        self._config, self._checkpoint = config, checkpoint
        self._forward = Forward(model, devices[0], checkpoint.vocab_size)
        self._writers: list[BatchWriter] = []
        self._host_blocks: list[HostBlocks] = []
        self._results: deque[list[ChunkResult]] = deque()
        self._overflow = (
            f"the logits are not finite: a value overflowed with dtype {str(model.dtype).removeprefix('torch.')} and "
            f"kv_cache_dtype {config.kv_cache_dtype}; bfloat16 and float32 have a wider range than float16"
        )
        with ExitStack() as self._resources, torch.no_grad():
            self.kernels = self._open_kernels(devices[0])
            self.model = self._choose()
            self._resources = self._resources.pop_all()
        weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.footprint = self._backend.footprint(weight_bytes, self._block_bytes)

    @torch.no_grad()
    def submit(self, plan: StepPlan) -> None:
        if isinstance(self.model, OwnCache):
            for request_id in plan.released:
                self.model.release(request_id)
            self._results.append([self._run_alone(self.model, chunk) for chunk in plan.chunks])
            return
        for blocks in self._host_blocks:
            blocks.move(plan)
        self._results.append(self._run_together(self.model, plan.chunks) if plan.chunks else [])

    def collect(self) -> list[ChunkResult]:
        return self._results.popleft()

    def encode(self, key: bytes, image: object, done: object) -> None:
        raise NotImplementedError("its capabilities say that it encodes no images")

    def forget(self, keys: list[bytes]) -> None:
        pass

    def close(self) -> None:
        self._resources.close()

    def _choose(self) -> Paged | OwnCache:
        forward, checkpoint, name = self._forward, self._checkpoint, type(self._forward.model).__name__
        try:
            trial = Trial(forward, min(_TRIAL_TOKENS, checkpoint.max_model_len))
        except Exception as error:  # this runs the model's code, which may raise anything
            raise checkpoint.refusal(f"it failed on a trial prompt: {type(error).__name__}: {error}") from error
        if not trial.logits.isfinite().all():
            raise checkpoint.refusal(f"on a trial prompt, {self._overflow}")
        if not trial.causal:
            raise checkpoint.refusal("its logits depend on later tokens, so it is not a decoder-only language model")
        try:
            forward(trial.tokens[:1], [checkpoint.max_model_len - 1], [0])
        except (IndexError, RuntimeError) as error:
            raise LoadError(f"max_model_len: {name} cannot reach {checkpoint.max_model_len} tokens: {error}") from None
        share = self._config.gpu_memory_utilization
        self._rooms = {on: memory.room(share, self._largest_step, graphs=False) for on, memory in self._memory.items()}
        try:
            layers = trace(forward, trial)
        except Unsuited as reason:
            return self._open_own_cache(trial, f"{name} cannot use paged attention ({reason})")
        logger.info("{} runs on transformers' code, with paged attention and batching", name)
        return self._open_paged(layers)

    def _open_paged(self, layers: list[Layer]) -> Paged:
        config, kernels = self._config, {self.kernels.device: self.kernels}
        for core, device in layers:
            if device not in kernels:
                kernels[device] = self._open_kernels(device)
            kernels[device].reserve(core)
        sizes = [k.block_bytes for k in kernels.values()]
        blocks = min(self._count_blocks(device, k.block_bytes) for device, k in kernels.items() if k.block_bytes)
        for k in kernels.values():
            allocate_cache(k, blocks)
            self._host_blocks.append(HostBlocks(k.cache))
        self.capabilities = Capabilities(blocks, count_host_blocks(config, max(sizes)))
        return Paged(self._forward, layers, kernels)

    def _open_own_cache(self, trial: Trial, why: str) -> OwnCache:
        config, own = self._config, OwnCache(self._forward, trial)
        how = "with its own cache" if own.caches else "and, with no cache that works, reads each whole at every step"
        logger.warning(
            "{}. It runs requests one at a time {}, which is slower. Chunked prefill, prefix caching, speculation, "
            "swap_space and kv_cache_dtype have no effect.",
            *(why, how),
        )
        # The blocks hold nothing. They make the scheduler admit only what a KV cache of the usual size would fit.
        model = self._forward.model
        settings = model.config.get_text_config()
        heads = getattr(settings, "num_attention_heads", 0) or 1
        width = getattr(settings, "hidden_size", 4096) * (getattr(settings, "num_key_value_heads", 0) or heads) // heads
        size = 2 * getattr(settings, "num_hidden_layers", 32) * width * model.dtype.itemsize * config.block_size
        blocks = self._count_blocks(self.kernels.device, size)
        self.capabilities = Capabilities(blocks, chunking=False, prefix_reuse=False, speculation=False)
        return own

    def _largest_step(self) -> None:
        rows = range(min(self._config.max_num_batched_tokens, self._checkpoint.max_model_len))
        self._forward([0] * len(rows), rows, rows)

    def _count_blocks(self, device: torch.device, block_bytes: int) -> int:
        self._block_bytes, length = block_bytes, self._checkpoint.max_model_len
        return count_blocks(self._config, length, block_bytes, self._rooms.get(device), self._promised)

    def _open_kernels(self, device: torch.device) -> Kernels:
        # torch's threads do the products here, and a second pool of spinning threads would fight them for the cores.
        config = self._config.model_copy(update={"threads": 1, "enforce_eager": True})
        tokens, length = config.max_num_batched_tokens, self._checkpoint.max_model_len
        self._backend = backend = choose_backend(config, self._forward.model.dtype, device.index or 0)
        choose_device(config, self._forward.device.index or 0)  # the first stays the current one
        writer = backend.writer(tokens, min(tokens, config.max_num_seqs), length, config.block_size, _SAMPLED_ROWS)
        self._writers.append(writer)
        kernels = backend.kernels(writer.batch)
        self._resources.callback(kernels.close)
        return kernels

    def _run_together(self, model: Paged, chunks: list[Chunk]) -> list[ChunkResult]:
        for writer in self._writers:
            writer.write(chunks)
        wanted = [list(choices_of(chunk)) for chunk in chunks]
        starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
        logits = model.logits(
            [token for chunk in chunks for token in chunk.tokens],
            [chunk.start + row for chunk in chunks for row in range(len(chunk.tokens))],
            [start + row for start, rows in zip(starts, wanted, strict=False) for row, _ in rows],
        )
        chosen = iter(self._sample(logits, [choice for rows in wanted for _, choice in rows]))
        return [
            result_of(chunk, list(islice(chosen, len(rows))), self._overflow)
            for chunk, rows in zip(chunks, wanted, strict=True)
        ]

    def _run_alone(self, model: OwnCache, chunk: Chunk) -> ChunkResult:
        wanted = list(choices_of(chunk))
        try:
            logits = model.logits(chunk, [row for row, _ in wanted])
        except Exception as error:  # such as running out of memory; other requests have caches of their own
            return ChunkResult(error=f"the model's code failed: {type(error).__name__}: {error}")
        return result_of(chunk, self._sample(logits, [choice for _, choice in wanted]), self._overflow)

    def _sample(self, logits: torch.Tensor, choices: list[Choice]) -> list[Chosen]:
        parts = [slice(start, start + _SAMPLED_ROWS) for start in range(0, len(choices), _SAMPLED_ROWS)]
        return [chosen for part in parts for chosen in self.kernels.sample(logits[part], choices[part])]
