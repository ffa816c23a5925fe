"""Runs step plans on one rank's part of a model."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.kernels.interface import Rows
from halimede.kernels.sampling import Choice, Chosen, Draws
from halimede.models.registry import family
from halimede.models.weights import RandomWeights, Weights
from halimede.parallel.group import Peers, Place
from halimede.protocol.errors import LoadError
from halimede.protocol.media import StepImage
from halimede.protocol.params import MAX_LOGPROBS, SamplingParams
from halimede.protocol.step import Capabilities, Chunk, ChunkResult, Draw, StepPlan
from halimede.runner.backend import choose_backend, limit_threads
from halimede.runner.batch import StagedWriter
from halimede.runner.cache import DeviceMemory, allocate_cache, count_blocks
from halimede.runner.choices import choices_of, result_of
from halimede.runner.swap import HostBlocks, count_host_blocks

if TYPE_CHECKING:
    from halimede.kernels.gpu.backend import GpuKernels
    from halimede.runner.graphs import Graphs

# The head runs on this many rows at a time, since a row of logits is up to a megabyte.
_LOGIT_ROWS, _DEVICE_LOGIT_ROWS = 96, 256
_DEVICE_FREE_ROWS = 64  # an estimate: well below a GPU's ratio of FLOPs to bytes read


class Runner:
    """An Executor. Every rank of a replica is given every plan; the one that samples has the results.

    On a CPU `submit` runs the step. On an accelerator it only queues it, and `collect` is the one wait.
    """

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        place: Place = Place(),  # noqa: B008 (it is frozen)
        peers: Peers | None = None,
        device_index: int = 0,
        promised: int = 0,
    ) -> None:
        self.place, self._peers = place, peers
        model_type, weights = family(checkpoint), _open_weights(config, checkpoint)
        limit_threads(config)
        backend = choose_backend(config, weights.dtype, device_index, peers)
        memory = None if backend.device.type == "cpu" else DeviceMemory(backend.device)
        self._overflow = (
            f"the logits are not finite: a value overflowed with dtype {_name(backend.precision.weights)} and "
            f"kv_cache_dtype {_name(backend.precision.cache)}; bfloat16 and float32 have a wider range than float16"
        )
        self._results: deque[Callable[[], list[ChunkResult]]] = deque()
        self._graphs: Graphs | None = None

        tokens, length = config.max_num_batched_tokens, checkpoint.max_model_len
        picks = _DEVICE_LOGIT_ROWS if backend.queued else _LOGIT_ROWS
        limits = tokens, min(tokens, config.max_num_seqs), length, config.block_size, picks, model_type.rope_axes
        self._writer = backend.writer(*limits)
        self._staged = self._writer if isinstance(self._writer, StagedWriter) else None
        self.kernels = k = backend.kernels(self._writer.batch)
        try:
            with _short_of_memory("the weights", "raise tensor_parallel_size, or set quantization to int8"):
                self.model = model_type(checkpoint, weights, k, place)
                self.model.load()
            self._least(0)  # every rank's weights are in memory before any measures what is left
            with _short_of_memory("the largest step", "lower max_num_batched_tokens, max_num_seqs or max_model_len"):
                share = config.gpu_memory_utilization
                room = memory.room(share, self._rehearse, backend.graphed) if memory else None
            blocks = self._least(count_blocks(config, length, k.block_bytes, room, promised))
            host_blocks = self._least(count_host_blocks(config, k.block_bytes))
            with _short_of_memory("the KV cache", "lower gpu_memory_utilization, num_blocks or kv_cache_memory_bytes"):
                self._record(blocks)
            if self._staged and backend.graphed:
                self._capture(self._staged)
        except BaseException:
            self.close()
            raise
        self._host_blocks = HostBlocks(k.cache)
        self.footprint = backend.footprint(k.weight_bytes, k.block_bytes)
        self.capabilities = Capabilities(blocks, host_blocks, image_tokens=self.model.image_tokens)
        if backend.queued:  # only a lone rank both samples a token and embeds it
            self.capabilities = replace(
                self.capabilities, free_rows=_DEVICE_FREE_ROWS, depth=1 if peers else 2, pending_tokens=not peers
            )

    def submit(self, plan: StepPlan) -> None:
        self._host_blocks.move(plan)
        self._results.append(self._run(plan))

    def collect(self) -> list[ChunkResult]:
        return self._results.popleft()()

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        assert self.model.features
        self.model.features.encode(key, image["arrays"], done)

    def forget(self, keys: list[bytes]) -> None:
        if self.model.features:
            self.model.features.forget(keys)

    def close(self) -> None:
        self.kernels.close()
        if hasattr(self, "model") and self.model.features:
            self.model.features.close()
        # A device's memory goes back now, not at some later collection. A rank with peers ends with its process.
        if self.kernels.device.type != "cpu" and not self._peers:
            self.kernels.cache = torch.empty(0, 0)
            for name in ("model", "_graphs", "_body", "_head", "_hidden", "_host_blocks"):
                vars(self).pop(name, None)
            with contextlib.suppress(RuntimeError):  # a device that has failed refuses this too
                torch.get_device_module(self.kernels.device).empty_cache()

    def _least(self, value: int) -> int:
        return self._peers.minimum(value) if self._peers else value

    def _record(self, blocks: int) -> None:
        """Make a cache of this size, and record the model's two parts on it."""
        k, place, peers, shape = self.kernels, self.place, self._peers, self.model.shape
        allocate_cache(k, blocks)
        hidden = self._buffer(0 if place.first else len(k.batch.token_ids), shape.hidden_size)
        logits = self._buffer(0 if place.tp_size == 1 else len(k.batch.picks), shape.vocab_size)

        def reduce(rows: Rows) -> Rows:
            if peers and place.tp_size > 1:
                k.all_reduce(rows, peers)
            return rows

        def body() -> Rows:
            if peers and not place.first:
                k.call(peers.receive, k.wrap(hidden))
            rows = self.model.forward(self.model.embed(reduce) if place.first else k.wrap(hidden), reduce)
            if peers and not place.last:
                k.call(peers.send, rows)
            self._hidden = rows
            return rows

        def head() -> Rows:
            part = self.model.logits(self._hidden)
            if not peers or place.tp_size == 1:
                return part
            whole = k.wrap(logits, picked=True)
            k.call(lambda part, whole: peers.gather(part, whole if place.samples else None), part, whole)
            return whole

        self._body = k.record(body)
        if place.last:
            self._head = k.record(head)

    def _buffer(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=self.kernels.dtype, device=self.kernels.device)

    def _rehearse(self) -> None:
        """Run the steps that need the most memory, on a cache of one block. This also compiles their kernels."""
        self._record(1)
        batch, length = self.kernels.batch, self.model.checkpoint.max_model_len
        tokens, sequences, table = len(batch.token_ids), len(batch.lengths), [0] * batch.block_tables.shape[1]
        draw = Draw(SamplingParams(top_k=50, top_p=0.9, typical_p=0.9, logprobs=MAX_LOGPROBS), 0, 0)
        prompts = [[0] * min(length, tokens - start) for start in range(0, tokens, length)][:sequences]
        scored = [Chunk(0, ids, length - len(ids), table, draw, targets=ids[: len(batch.picks) - 1]) for ids in prompts]
        self._run(StepPlan(scored))
        self._run(StepPlan([Chunk(0, [0], min(length, 1024) - 1, table, draw)] * sequences))
        for count in (1, 32):  # small steps take other variants of the kernels
            self._run(StepPlan([Chunk(0, prompts[0][:count], 0, table)]))

    def _capture(self, writer: StagedWriter) -> None:
        from halimede.runner.graphs import Graphs  # it brings in Triton

        try:
            with _short_of_memory("the graphs", "lower gpu_memory_utilization or max_num_seqs, or set enforce_eager"):
                self._graphs = Graphs(cast("GpuKernels", self.kernels), writer, self._body)
        except RuntimeError as error:
            raise LoadError(f"enforce_eager: set it, since capturing a graph failed: {error}") from error

    def _run(self, plan: StepPlan) -> Callable[[], list[ChunkResult]]:
        """Start a step. The function returned waits for its results."""
        chunks, staged = plan.chunks, self._staged
        size = self._graphs.size_for(chunks) if self._graphs else 0
        staged.write(chunks, size) if staged else self._writer.write(chunks)
        self.model.begin_step(plan)
        if not chunks:
            return list
        self._hidden = self._graphs.run(size) if self._graphs and size else self._body()
        if not self.place.last:
            return list

        rows: list[int] = []
        choices: list[Choice] = []
        first_row, bounds = 0, [0]
        for chunk in chunks:
            for row, choice in choices_of(chunk):
                rows.append(first_row + row)
                choices.append(choice)
            first_row += len(chunk.tokens)
            bounds.append(len(rows))
        parts: list[Iterable[Chosen]] = []
        sample, most = Draws if staged else self.kernels.sample, len(self.kernels.batch.picks)
        for start in range(0, len(rows), most):
            self._writer.pick(rows[start : start + most])
            logits = self._head()
            if self.place.samples:
                parts.append(sample(logits, choices[start : start + most]))
        if not self.place.samples:
            return list
        if staged:
            places = {chunk.request_id: end - 1 for chunk, end in zip(chunks, bounds[1:], strict=True)}
            staged.drawn = torch.cat([part.tokens for part in cast(list[Draws], parts)]), places
        # The caller may change a chunk's sequences before it collects.
        chunks = [replace(c, tokens=[*c.tokens], targets=[*c.targets]) if c.drafts or c.targets else c for c in chunks]

        def results() -> list[ChunkResult]:
            chosen = [one for part in parts for one in part]
            return [result_of(c, chosen[bounds[i] : bounds[i + 1]], self._overflow) for i, c in enumerate(chunks)]

        return results


@contextlib.contextmanager
def _short_of_memory(needing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # torch's own class derives from it, and plug-ins raise it bare
        if "out of memory" not in str(error).lower():
            raise
        raise LoadError(f"the device has too little memory for {needing}: {advice} ({str(error)[:300]})") from None


def _open_weights(config: EngineConfig, checkpoint: Checkpoint) -> Weights:
    if config.load_format != "dummy":
        return Weights(checkpoint.path)
    named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return RandomWeights(checkpoint.path, getattr(torch, named if named in ("float32", "float16") else "bfloat16"))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
