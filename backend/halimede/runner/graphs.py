"""Replays steps as CUDA graphs, padded to a few fixed sizes. Capture has run only against stand-ins for CUDA."""

import bisect
import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halimede.kernels.gpu.backend import GpuKernels
from halimede.protocol.step import COUNT, StepPlan
from halimede.runner.batch import StagedWriter

# Beyond the largest, launches take less time than the device's work.
_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32), *range(512, 1025, 64))
_PIECEWISE_SIZES = (32, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
_LONGEST_CHUNK = (
    17  # a token and its drafts. In a flat graph each token reads the context alone, which a prompt should not
)


class Shape(NamedTuple):
    size: int
    flat: bool  # each token is a sequence, and attention is captured too. Otherwise it runs between the pieces


class Graphs:
    """A `Kernels.call` cannot be captured, so it cuts a step into several graphs and runs between them.

    On a device without graphs, a padded step is simply run again.
    """

    def __init__(self, kernels: GpuKernels, writer: StagedWriter, step: Callable[[], Tensor]) -> None:
        self._kernels, self._step, batch = kernels, step, kernels.batch
        self._sizes = {True: _up_to(_SIZES, len(batch.lengths)), False: _up_to(_PIECEWISE_SIZES, len(batch.token_ids))}
        self._captured: dict[Shape, tuple[list[Callable[[], object]], Tensor]] = {}
        module = torch.get_device_module(kernels.device)
        if hasattr(module, "CUDAGraph"):
            writer.write_idle(self._sizes[True][-1])
            self._capture_all(module)

    def shape_for(self, plan: StepPlan) -> Shape | None:
        """What to pad a step to, or None if it is to run as it is."""
        tokens = plan.chunks[COUNT].sum()
        # Tokens that pass on a state, or that see later ones of their image, cannot each be a sequence.
        bound = self._kernels.batch.groups[-1].recurrent or (plan.media and plan.media["images"])
        flat = bool(tokens <= self._sizes[True][-1] and plan.chunks[COUNT].max() <= (1 if bound else _LONGEST_CHUNK))
        sizes = self._sizes[flat]
        return Shape(sizes[bisect.bisect_left(sizes, tokens)], flat) if tokens <= sizes[-1] else None

    def run(self, shape: Shape) -> Tensor:
        """The rows are valid until the next step: all graphs share one pool of memory."""
        if shape not in self._captured:
            return self._padded(shape, partial(_call, self._kernels.batch.num_tokens))
        parts, rows = self._captured[shape]
        for part in parts:
            part()
        return rows

    def _capture_all(self, module: Any) -> None:
        stream, pool = module.Stream(), module.graph_pool_handle()
        shapes = sorted(Shape(size, flat) for flat, sizes in self._sizes.items() for size in sizes)
        gc.collect()  # to destroy an older engine's graphs now: during a capture that is an error
        module.synchronize()
        with module.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # before a first call, or after a last
            # What cannot be captured happens first: compiling, and cuBLAS and NCCL setting themselves up.
            for shape in shapes:
                self._padded(shape, lambda function, rows: None)
            module.synchronize()
            module.empty_cache()
            for shape in reversed(shapes):  # the smaller ones then fit in the memory of the largest
                self._capture(module, pool, shape)
        module.synchronize()

    def _capture(self, module: Any, pool: object, shape: Shape) -> None:
        batch, graphs = self._kernels.batch, []
        parts: list[Callable[[], object]] = []

        def begin() -> None:
            graphs.append(module.CUDAGraph())
            parts.append(graphs[-1].replay)
            graphs[-1].capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's watchdog keeps polling

        def cut(function: Callable[..., object], rows: Sequence[Tensor]) -> None:
            graphs[-1].capture_end()
            parts.append(lambda: _call(batch.num_tokens, function, rows))
            begin()

        begin()
        try:
            self._captured[shape] = parts, self._padded(shape, cut)
        finally:
            graphs[-1].capture_end()

    def _padded(self, shape: Shape, interrupt: Callable[[Callable[..., object], Sequence[Tensor]], None]) -> Tensor:
        k, batch = self._kernels, self._kernels.batch
        tokens, sequences = batch.num_tokens, batch.num_sequences
        k.interrupt, k.piecewise = interrupt, 0 if shape.flat else self._sizes[False][-1]
        batch.num_tokens, batch.num_sequences = shape.size, shape.size if shape.flat else sequences
        try:
            return self._step()
        finally:
            k.interrupt, k.piecewise, batch.num_tokens, batch.num_sequences = None, 0, tokens, sequences


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit] * (limit <= sizes[-1])


def _call(live: int, function: Callable[..., object], rows: Sequence[Tensor]) -> None:
    function(*(each[:live] for each in rows))
