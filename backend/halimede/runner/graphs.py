"""Replays small steps as CUDA graphs, padded to a few fixed sizes. Capture has run only against stand-ins for CUDA."""

import bisect
import gc
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halimede.kernels.gpu.backend import GpuKernels
from halimede.protocol.step import Chunk
from halimede.runner.batch import StagedWriter

_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
_LONGEST_CHUNK = 17  # a token and its drafts. In a graph each token reads the context alone, which a prompt should not


class Graphs:
    """A `Kernels.call` cannot be captured, so it cuts a step into several graphs and runs between them.

    On a device without graphs, a padded step is simply run again.
    """

    def __init__(self, kernels: GpuKernels, writer: StagedWriter, step: Callable[[], Tensor]) -> None:
        self._kernels, self._step = kernels, step
        largest = min(len(kernels.batch.lengths), _SIZES[-1])
        self.sizes = [size for size in _SIZES if size < largest] + [largest]
        self._captured: dict[int, tuple[list[Callable[[], object]], Tensor]] = {}
        module = torch.get_device_module(kernels.device)
        if hasattr(module, "CUDAGraph"):
            writer.write([], padded_to=largest)
            self._capture_all(module)

    def size_for(self, chunks: Sequence[Chunk]) -> int:
        """The size to pad a step to, or 0 if it is to run as it is."""
        counts = [len(chunk.tokens) for chunk in chunks]
        if not 0 < sum(counts) <= self.sizes[-1] or max(counts) > _LONGEST_CHUNK:
            return 0
        return self.sizes[bisect.bisect_left(self.sizes, sum(counts))]

    def run(self, size: int) -> Tensor:
        """The rows are valid until the next step: all graphs share one pool of memory."""
        if size not in self._captured:
            return self._padded(size, partial(_call, self._kernels.batch.num_tokens))
        parts, rows = self._captured[size]
        for part in parts:
            part()
        return rows

    def _capture_all(self, module: Any) -> None:
        stream, pool = module.Stream(), module.graph_pool_handle()
        gc.collect()  # to destroy an older engine's graphs now: during a capture that is an error
        module.synchronize()
        with module.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # before a first call, or after a last
            # What cannot be captured happens first: compiling, and cuBLAS and NCCL setting themselves up.
            for size in self.sizes:
                self._padded(size, lambda function, rows: None)
            module.synchronize()
            module.empty_cache()
            for size in reversed(self.sizes):  # the smaller ones then fit in the memory of the largest
                self._capture(module, pool, size)
        module.synchronize()

    def _capture(self, module: Any, pool: object, size: int) -> None:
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
            self._captured[size] = parts, self._padded(size, cut)
        finally:
            graphs[-1].capture_end()

    def _padded(self, size: int, interrupt: Callable[[Callable[..., object], Sequence[Tensor]], None]) -> Tensor:
        k, live = self._kernels, self._kernels.batch.num_tokens
        k.interrupt, k.batch.num_tokens, k.batch.num_sequences = interrupt, size, size
        try:
            return self._step()
        finally:
            k.interrupt, k.batch.num_tokens, k.batch.num_sequences = None, live, live


def _call(live: int, function: Callable[..., object], rows: Sequence[Tensor]) -> None:
    function(*(each[:live] for each in rows))
