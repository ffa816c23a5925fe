"""Replays steps as CUDA graphs, padded to a few fixed sizes. Capture has run only against stand-ins for CUDA."""

import bisect
import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.backend import Body, Forwarded, Kernels, ModelCode
from halimede.kernels.batch import StepContext
from halimede.kernels.gpu.backend import GpuKernels, GpuOps
from halimede.kernels.layers import Attention, DeltaRule
from halimede.kernels.ops import TensorParallel
from halimede.protocol.errors import LoadError
from halimede.protocol.step import COUNT, StepPlan
from halimede.runner.model import short_of_memory
from halimede.runner.step.batch import BatchWriter, Padding, StagedWriter

# Beyond the largest, launches take less time than the device's work.
_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, 1025, 64))
_PIECEWISE_SIZES = (32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
_LONGEST_CHUNK = 17  # a token and its drafts. In a flat graph each token reads the context alone, unlike a prompt's

Piece = Callable[[GpuOps], object]
"""Part of a step. It is given the operations on the step's live rows."""


class _Captured(NamedTuple):
    pieces: list[Piece]
    body: Body[Tensor]


class _FlatOps(GpuOps):
    """On padded rows. What cannot be captured is handed to `cut`."""

    def __init__(self, graphs: "Graphs", size: int, cut: Callable[[Piece], object]) -> None:
        super().__init__(graphs.kernels, StepContext(size, size), graphs.cache, graphs.peers, picked=False)
        self._graphs, self._cut = graphs, cut

    def call(self, function: Callable[..., object], *rows: Tensor) -> None:
        self._cut(lambda live: function(*(each[: live.rows] for each in rows)))


class _PiecewiseOps(_FlatOps):
    """The operations in which tokens meet are cut out too, as their launches depend on the sequences' lengths."""

    def attend(self, queries: Tensor, layer: Attention) -> Tensor:
        out = self.mixer_rows("output", len(queries), layer.heads * layer.value_dim)
        self._cut(lambda live: out[: live.rows].copy_(live.attend(queries[: live.rows], layer)))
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
        self, kernels: Kernels, writer: BatchWriter, code: ModelCode, cache: Tensor, peers: TensorParallel | None
    ) -> None:
        assert isinstance(kernels, GpuKernels) and isinstance(writer, StagedWriter)
        self.kernels, self.cache, self.peers, self._code = kernels, cache, peers, code
        self._flat_sizes = _up_to(_SIZES, writer.limits.sequences)
        self._piecewise_sizes = _up_to(_PIECEWISE_SIZES, writer.limits.tokens)
        self._captured: dict[Padding, _Captured] = {}
        self._shared: dict[object, Tensor] = {}
        module = torch.get_device_module(kernels.device)
        if hasattr(module, "CUDAGraph"):
            writer.write_idle(self._flat_sizes[-1])
            try:
                with short_of_memory(
                    "the graphs", "lower gpu_memory_utilization or max_num_seqs, or set enforce_eager"
                ):
                    self._capture_all(module)
            except RuntimeError as error:
                raise LoadError(f"enforce_eager: set it, since capturing a graph failed: {error}") from error

    def padding_for(self, plan: StepPlan) -> Padding | None:
        """None if the step is to run as it is."""
        tokens = plan.chunks[COUNT].sum()
        # Tokens that pass on a state, or that see later ones of their image, cannot each be a sequence.
        bound = self.kernels.batch.groups[-1].recurrent or (plan.media and plan.media["images"])
        flat = bool(tokens <= self._flat_sizes[-1] and plan.chunks[COUNT].max() <= (1 if bound else _LONGEST_CHUNK))
        sizes = self._flat_sizes if flat else self._piecewise_sizes
        return Padding(sizes[bisect.bisect_left(sizes, tokens)], flat) if tokens <= sizes[-1] else None

    def run(self, padding: Padding, context: StepContext) -> Forwarded:
        """All graphs share one pool of memory."""
        live = self.kernels.ops(context, self.cache, self.peers)
        if padding in self._captured:
            pieces, body = self._captured[padding]
            for piece in pieces:
                piece(live)
        else:
            body = self._run_padded(padding, lambda piece: piece(live))
        outputs = [rows[: context.tokens] for rows in body.outputs]
        return self.kernels.forwarded(Body(outputs, body.head), self.cache, self.peers)

    def shared_rows(self, use: str, shape: tuple[int, ...]) -> Tensor:
        """Those that pass between a graph and what is cut out of it. They serve all layers and graphs."""
        if (use, shape) not in self._shared:
            self._shared[use, shape] = self.kernels.buffer(self._piecewise_sizes[-1], *shape)
        return self._shared[use, shape]

    def _run_padded(self, padding: Padding, cut: Callable[[Piece], object]) -> Body[Tensor]:
        return self._code((_FlatOps if padding.flat else _PiecewiseOps)(self, padding.size, cut))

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
            pieces.append(partial(_replay, graphs[-1]))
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


def _replay(graph: Any, live: GpuOps) -> None:
    graph.replay()


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit <= sizes[-1])
