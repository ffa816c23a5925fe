"""Moves pages between the KV cache and host memory, many at a time, and off the stream that runs the steps."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halimede.protocol.jobs import Page
from halimede.runner.offload.tier import Parts

BATCH_BYTES = 64 << 20


class PageCopies:
    """For a cache in host memory, which is read and written where it lies."""

    def __init__(self, caches: Sequence[Tensor]) -> None:
        self.caches, self.block_bytes = caches, sum(cache.shape[1] for cache in caches)

    def mark(self) -> Any:
        """Stands for the steps so far. It is called on their thread."""

    def wait_for(self, mark: Any) -> None:
        """Later copies come after those steps."""

    def batches(self, pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
        count = max(BATCH_BYTES // (self.block_bytes * max((len(page.blocks) for page in pages), default=1)), 1)
        for start in range(0, len(pages), count):
            yield pages[start : start + count]

    def buffers(self, batch: Sequence[Page]) -> list[Parts]:
        """Each page's bytes on the host, until the next call."""
        arrays = [cache.numpy() for cache in self.caches]
        return [[array[block] for array in arrays for block in page.blocks] for page in batch]

    def download(self, batch: Sequence[Page]) -> None:
        """Fills the buffers."""

    def upload(self, batch: Sequence[Page]) -> None:
        """From the buffers."""


class StagedCopies(PageCopies):
    """For a device: one gather or scatter for a batch, and one copy through pinned memory."""

    def __init__(self, caches: Sequence[Tensor]) -> None:
        super().__init__(caches)
        self._module = torch.get_device_module(caches[0].device)
        self._pinned = caches[0].device.type != "cpu"
        self._streams = [self._module.Stream(cache.device) if self._pinned else None for cache in caches]
        self._staging = [torch.empty(0) for _ in caches]

    def mark(self) -> Any:
        return [self._module.current_stream(cache.device).record_event() for cache in self.caches if self._pinned]

    def wait_for(self, mark: Any) -> None:
        for event in mark:
            event.synchronize()

    def buffers(self, batch: Sequence[Page]) -> list[Parts]:
        ends = np.cumsum([len(page.blocks) for page in batch]).tolist()
        if ends[-1] > len(self._staging[0]):
            self._staging = [
                torch.empty(ends[-1], cache.shape[1], dtype=torch.uint8, pin_memory=self._pinned)
                for cache in self.caches
            ]
        arrays = [staging.numpy() for staging in self._staging]
        return [[array[start:end].ravel() for array in arrays] for start, end in zip([0, *ends], ends, strict=False)]

    def download(self, batch: Sequence[Page]) -> None:
        blocks = [block for page in batch for block in page.blocks]
        for cache, staging, stream in zip(self.caches, self._staging, self._streams, strict=True):
            with self._on(stream):
                staging[: len(blocks)].copy_(cache[blocks])

    def upload(self, batch: Sequence[Page]) -> None:
        blocks = [block for page in batch for block in page.blocks]
        for cache, staging, stream in zip(self.caches, self._staging, self._streams, strict=True):
            with self._on(stream):
                cache[blocks] = staging[: len(blocks)].to(cache.device)
            if stream:
                stream.synchronize()

    def _on(self, stream: Any) -> AbstractContextManager[Any]:
        return self._module.stream(stream) if stream else nullcontext()
