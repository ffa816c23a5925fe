"""Runs step plans on one rank's part of a model."""

from collections import deque

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.kernels.interface import Rows
from halimede.kernels.memory import lazy_bytes
from halimede.kernels.sampling import Choice, Chosen
from halimede.models.registry import family
from halimede.models.weights import RandomWeights, Weights
from halimede.parallel.group import Peers, Place
from halimede.protocol.step import Capabilities, Chunk, ChunkResult, StepPlan
from halimede.runner.backend import choose_kernels, choose_precision
from halimede.runner.batch import BatchWriter
from halimede.runner.cache import count_blocks
from halimede.runner.choices import choices_of, result_of
from halimede.runner.swap import HostBlocks, count_host_blocks

_LOGIT_ROWS = 96  # the head runs on this many rows at a time, since a row of logits is up to a megabyte


class Runner:
    """An Executor. Every rank of a replica is given every plan; the one that samples has the results."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        place: Place = Place(),  # noqa: B008 (it is frozen)
        peers: Peers | None = None,
        device_index: int = 0,
    ) -> None:
        self.place, self._peers = place, peers
        model_type, weights = family(checkpoint), _open_weights(config, checkpoint)
        precision = choose_precision(config, weights.dtype)
        tokens, length = config.max_num_batched_tokens, checkpoint.max_model_len
        sequences = min(tokens, config.max_num_seqs)
        self._writer = BatchWriter(tokens, sequences, length, config.block_size, _LOGIT_ROWS, model_type.rope_axes)
        self.kernels = k = choose_kernels(config, self._writer.batch, precision)
        try:
            self.model = model_type(checkpoint, weights, k, place)
            self.model.load()
            if peers:
                peers.minimum(0)  # every rank's weights are in memory before any measures what is left
            counts = count_blocks(config, length, k.block_bytes), count_host_blocks(config, k.block_bytes)
            blocks, host_blocks = map(peers.minimum, counts) if peers else counts
            k.cache = lazy_bytes(blocks * k.block_bytes).view(blocks, k.block_bytes)
            self._record()
        except BaseException:
            k.close()
            raise
        self.capabilities = Capabilities(blocks, host_blocks)
        self._host_blocks = HostBlocks(k.cache)
        self.weight_bytes = k.weight_bytes
        self._results: deque[list[ChunkResult]] = deque()
        self._overflow = (
            f"the logits are not finite: a value overflowed with dtype {_name(precision.weights)} and kv_cache_dtype "
            f"{_name(precision.cache)}; bfloat16 and float32 have a wider range than float16"
        )

    def submit(self, plan: StepPlan) -> None:
        self._host_blocks.move(plan)
        self._writer.write(plan.chunks)
        self.model.begin_step(plan)
        self._results.append(self._run(plan.chunks) if plan.chunks else [])

    def collect(self) -> list[ChunkResult]:
        return self._results.popleft()

    def close(self) -> None:
        self.kernels.close()

    def _record(self) -> None:
        k, model, place, peers = self.kernels, self.model, self.place, self._peers
        hidden = self._buffer(len(k.batch.token_ids), model.shape.hidden_size)
        logits = self._buffer(_LOGIT_ROWS, model.shape.vocab_size)

        def reduce(rows: Rows) -> Rows:
            if peers and place.tp_size > 1:
                k.all_reduce(rows, peers)
            return rows

        def body() -> Rows:
            if peers and not place.first:
                k.call(peers.receive, k.wrap(hidden))
            rows = model.forward(model.embed(reduce) if place.first else k.wrap(hidden), reduce)
            if peers and not place.last:
                k.call(peers.send, rows)
            self._hidden = rows
            return rows

        def head() -> Rows:
            part = model.logits(self._hidden)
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

    def _run(self, chunks: list[Chunk]) -> list[ChunkResult]:
        self._body()
        if not self.place.last:
            return []
        rows: list[int] = []
        choices: list[Choice] = []
        first_row, bounds = 0, [0]
        for chunk in chunks:
            for row, choice in choices_of(chunk):
                rows.append(first_row + row)
                choices.append(choice)
            first_row += len(chunk.tokens)
            bounds.append(len(rows))
        chosen: list[Chosen] = []
        for start in range(0, len(rows), _LOGIT_ROWS):
            self._writer.pick(rows[start : start + _LOGIT_ROWS])
            logits = self._head()
            if self.place.samples:
                chosen += self.kernels.sample(logits, choices[start : start + _LOGIT_ROWS])
        if not self.place.samples:
            return []
        return [result_of(chunk, chosen[bounds[i] : bounds[i + 1]], self._overflow) for i, chunk in enumerate(chunks)]


def _open_weights(config: EngineConfig, checkpoint: Checkpoint) -> Weights:
    if config.load_format != "dummy":
        return Weights(checkpoint.path)
    named = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    return RandomWeights(checkpoint.path, getattr(torch, named if named in ("float32", "float16") else "bfloat16"))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
