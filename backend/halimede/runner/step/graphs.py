"""Replays steps as CUDA graphs, padded to a few fixed sizes. Capture has run only against stand-ins for CUDA."""

import bisect
import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halimede.kernels import sampling
from halimede.kernels.backend import Body, Forwarded, Kernels, ModelCode
from halimede.kernels.batch import StepContext
from halimede.kernels.eager.sampler import Controls
from halimede.kernels.gpu.backend import GpuKernels
from halimede.kernels.gpu.ops import GpuOps
from halimede.kernels.gpu.sampler import draw
from halimede.kernels.layers import Attention, Compressor, DeltaRule
from halimede.kernels.ops import TensorParallel
from halimede.protocol.errors import LoadError
from halimede.protocol.step import COUNT, StepPlan
from halimede.runner.model import ModelOutput, short_of_memory
from halimede.runner.step.batch import BatchWriter, Padding, StagedWriter
from halimede.runner.step.sampling import Picks

# Beyond the largest, launches take less time than the device's work.
_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, 1025, 64))
_PIECEWISE_SIZES = (32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
_LONGEST_CHUNK = 17  # a token and its drafts. In a flat graph each token reads the context alone, unlike a prompt's

Piece = Callable[[GpuOps], object]
"""Part of a step. It is given the operations on the step's live rows."""


class _Captured(NamedTuple):
    pieces: list[Piece]
    results: "_Results"


class _Results(NamedTuple):
    body: Body[Tensor]
    logits: Tensor | None = None
    drawn: tuple[Tensor, Tensor] | None = None


class _FlatOps(GpuOps):
    """On padded rows. What cannot be captured is handed to `cut`."""

    def __init__(self, graphs: "Graphs", size: int, cut: Callable[[Piece], object], picked: bool = False) -> None:
        super().__init__(graphs.kernels, StepContext(size, size, size), graphs.cache, graphs.peers, picked)
        self._graphs, self._cut = graphs, cut

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        self._cut(lambda live: function(*(each if self.picked else each[: live.rows] for each in rows)))


class _PiecewiseOps(_FlatOps):
    """The operations in which tokens meet are cut out too, as their launches depend on the sequences' lengths."""

    def attend(self, queries: Tensor, layer: Attention) -> Tensor:
        out = self.mixer_rows("output", len(queries), layer.heads * layer.value_dim)
        self._cut(lambda live: out[: live.rows].copy_(live.attend(queries[: live.rows], layer)))
        return out

    def select_tokens(self, queries: Tensor, weights: Tensor | None, indexer: Attention) -> None:
        kept = None if weights is None else self.mixer_rows("index weights", *weights.shape).copy_(weights)
        self._cut(
            lambda live: live.select_tokens(queries[: live.rows], None if kept is None else kept[: live.rows], indexer)
        )

    def compress(self, x: Tensor, layer: Compressor) -> Tensor:
        out = self.mixer_rows("output", len(x), layer.biases.shape[1])
        self._cut(lambda live: out[: live.rows].copy_(live.compress(out[: live.rows], layer)))
        return out

    def delta_rule(self, x: Tensor, layer: DeltaRule) -> Tensor:
        inputs = self.mixer_rows("input", *x.shape).copy_(x)
        out = self.mixer_rows("output", len(x), layer.shape.value_heads * layer.shape.value_dim)
        self._cut(lambda live: out[: live.rows].copy_(live.delta_rule(inputs[: live.rows], layer)))
        return out

    def mixer_rows(self, use: str, count: int, *shape: int) -> Tensor:
        return self._graphs.shared_rows(use, shape)[:count]


class Graphs:
    """On a device without graphs, a padded step is simply run again."""

    def __init__(
        self,
        kernels: Kernels,
        writer: BatchWriter,
        code: ModelCode,
        cache: Tensor,
        peers: TensorParallel | None,
        draws: bool,
    ) -> None:
        """If it `draws`, the code has a head that gives logits."""
        assert isinstance(kernels, GpuKernels) and isinstance(writer, StagedWriter)
        self.kernels, self.cache, self.peers, self._code = kernels, cache, peers, code
        self._flat_sizes = _up_to(_SIZES, writer.limits.sequences)
        self._piecewise_sizes = _up_to(_PIECEWISE_SIZES, writer.limits.tokens)
        self._writer, self._head_rows = writer, min(writer.limits.logit_rows, self._flat_sizes[-1]) * draws
        self._table = torch.zeros(self._head_rows, sampling.WIDTH, dtype=torch.int32, device=kernels.device)
        self._table[:, sampling.MASK : sampling.GREEN + 1] = -1
        self._no_masks = torch.zeros(1, 16, dtype=torch.uint8, device=kernels.device)
        self._captured: dict[Padding, _Captured] = {}
        self._shared: dict[object, Tensor] = {}
        module = torch.get_device_module(kernels.device)
        if hasattr(module, "CUDAGraph"):
            writer.write_idle(self._flat_sizes[-1])
            writer.batch.logits_indices.zero_()
            try:
                with short_of_memory(
                    "the graphs", "lower gpu_memory_utilization or max_num_seqs, or set enforce_eager"
                ):
                    self._capture_all(module)
            except RuntimeError as error:
                raise LoadError(f"enforce_eager: set it, since capturing a graph failed: {error}") from error

    def padding_for(self, plan: StepPlan, sees_ahead: bool = False) -> Padding | None:
        """None if the step is to run as it is."""
        tokens = plan.chunks[COUNT].sum()
        # Tokens that pass on a state, or that see later ones of their image, cannot each be a sequence.
        bound = self.kernels.batch.groups[-1].recurrent or (plan.media and plan.media["images"])
        longest = 1 if bound or sees_ahead else _LONGEST_CHUNK
        flat = bool(tokens <= self._flat_sizes[-1] and plan.chunks[COUNT].max() <= longest)
        sizes = self._flat_sizes if flat else self._piecewise_sizes
        return Padding(sizes[bisect.bisect_left(sizes, tokens)], flat) if tokens <= sizes[-1] else None

    def has_head(self, padding: Padding) -> bool:
        """Whether its graph holds the head and the draw too."""
        return padding.flat and padding.size <= self._head_rows

    def run(self, padding: Padding, context: StepContext) -> Forwarded:
        body = self._replay(padding, context).body
        outputs = [rows[: context.tokens] for rows in body.outputs]
        return self.kernels.forwarded(Body(outputs, body.head), self.cache, self.peers)

    def run_with_head(self, padding: Padding, context: StepContext, picks: Picks, samples: bool) -> ModelOutput:
        """The graph's draw is of use only if no row's logits are to be edited. Spare rows repeat an earlier step's."""
        count, rows = len(picks.indices), picks.sampling
        self._writer.pick(np.pad(picks.indices, (0, padding.size - count)))
        if rows and samples and rows.unedited:
            self._table[:count] = rows.uploaded(self.kernels.device)
        else:
            rows = None
        body, logits, drawn = self._replay(padding, context)
        assert logits is not None and drawn
        outputs, sampled = [each[: context.tokens] for each in body.outputs], None
        if rows and count:
            given = Controls(rows.table, self._table[:count], self._no_masks)
            sampled = self.kernels.sampler.report(logits[:count], rows, given, drawn[0][:count], drawn[1][:count])
        return ModelOutput(iter([logits[:count]] if count else []), outputs, sampled=sampled)

    def shared_rows(self, use: str, shape: tuple[int, ...], count: int = 0) -> Tensor:
        """Those that outlast a graph, or pass between it and what is cut out of it. All graphs share them."""
        if (use, shape) not in self._shared:
            self._shared[use, shape] = self.kernels.buffer(count or self._piecewise_sizes[-1], *shape)
        return self._shared[use, shape]

    def _replay(self, padding: Padding, context: StepContext) -> _Results:
        """All graphs share one pool of memory."""
        live = self.kernels.ops(context, self.cache, self.peers)
        if padding not in self._captured:
            return self._run_padded(padding, lambda piece: piece(live))
        for piece in self._captured[padding].pieces:
            piece(live)
        return self._captured[padding].results

    def _run_padded(self, padding: Padding, cut: Callable[[Piece], object]) -> _Results:
        size = padding.size
        body = self._code((_FlatOps if padding.flat else _PiecewiseOps)(self, size, cut))
        if not (body.head and self.has_head(padding)):
            return _Results(body)
        own = body.head(_FlatOps(self, size, cut, picked=True))
        logits = self.shared_rows("logits", (own.shape[1],), self._head_rows)[:size].copy_(own)
        return _Results(Body(body.outputs), logits, draw(logits, logits, self._table[:size], self._no_masks))

    def _capture_all(self, module: Any) -> None:
        stream, pool = module.Stream(), module.graph_pool_handle()
        paddings = [Padding(size, flat=True) for size in self._flat_sizes]
        paddings = sorted(paddings + [Padding(size, flat=False) for size in self._piecewise_sizes])
        gc.collect()  # to destroy an older engine's graphs now: during a capture that is an error
        module.synchronize()
        with module.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # before a first call, or after a last
            # What cannot be captured happens first: compiling, and cuBLAS and NCCL setting themselves up.
            for padding in paddings:
                self._run_padded(padding, lambda piece: None)
            module.synchronize()
            module.empty_cache()
            for padding in reversed(paddings):  # the smaller ones then fit in the memory of the largest
                self._captured[padding] = self._capture(module, pool, padding)
        module.synchronize()

    def _capture(self, module: Any, pool: object, padding: Padding) -> _Captured:
        graphs: list[Any] = []
        pieces: list[Piece] = []

        def begin() -> None:
            graphs.append(module.CUDAGraph())
            pieces.append(partial(_launch, graphs[-1]))
            graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's watchdog keeps polling

        def cut(piece: Piece) -> None:
            graphs[-1].capture_end()
            pieces.append(piece)
            begin()

        begin()
        try:
            return _Captured(pieces, self._run_padded(padding, cut))
        finally:
            graphs[-1].capture_end()


def _launch(graph: Any, live: GpuOps) -> None:
    graph.replay()


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit <= sizes[-1])
