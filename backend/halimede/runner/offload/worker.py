"""One rank's side of the cache tiers. Fetches have a thread of their own, so that none waits behind a write."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from torch import Tensor

from halimede.config.engine import EngineConfig
from halimede.kernels.staging import select_device
from halimede.protocol.jobs import ClearPages, FetchPages, FindPages, JobDone, PageCosts, StorePages, answer
from halimede.runner.offload.copies import PageCopies, StagedCopies
from halimede.runner.offload.disk import DiskTier
from halimede.runner.offload.tier import HostTier, Parts, Tier

_FORGETTING = 0.98  # of a tier's slowness at each look, so that one that was passed over is measured again


class OffloadWorker:
    def __init__(self, config: EngineConfig, caches: Sequence[Tensor], identity: bytes, ranks: int) -> None:
        """`ranks` counts those of one replica."""
        self._tiers: list[Tier] = []  # the fastest first
        if config.kv_offloading_size:
            self._tiers.append(HostTier(int(config.kv_offloading_size * 2**30) // (ranks * config.data_parallel_size)))
        if config.kv_offloading_path:
            self._tiers.append(
                DiskTier(config.kv_offloading_path, int(config.kv_offloading_disk_size * 2**30), identity)
            )
        devices = [cache.device for cache in caches if cache.device.type != "cpu"]
        kind = StagedCopies if devices else PageCopies
        self._incoming, self._outgoing = kind(caches), kind(caches)
        start: dict[str, Any] = {"initializer": select_device, "initargs": devices[:1]} if devices else {}
        self._finder = ThreadPoolExecutor(1, "halimede-find")
        self._reader = ThreadPoolExecutor(1, "halimede-fetch", **start)
        self._writer = ThreadPoolExecutor(1, "halimede-store", **start)

    def find(self, job: FindPages, done: JobDone[PageCosts]) -> None:
        self._finder.submit(answer, partial(self._find, job), done)

    def fetch(self, job: FetchPages, done: JobDone[int]) -> None:
        self._reader.submit(answer, partial(self._fetch, job, self._incoming.mark()), done)

    def store(self, job: StorePages, done: JobDone[int]) -> None:
        self._writer.submit(answer, partial(self._store, job, self._outgoing.mark()), done)

    def clear(self, job: ClearPages, done: JobDone[int]) -> None:
        self._writer.submit(answer, self._clear, done)

    def close(self) -> None:
        """What was to be stored is stored."""
        for threads in (self._finder, self._reader, self._writer):
            threads.shutdown()

    def _find(self, job: FindPages) -> PageCosts:
        for each in self._tiers:
            each.seconds_per_byte *= _FORGETTING
        found = [next((tier for tier in self._tiers if tier.has(key)), None) for key in job.keys]
        return PageCosts([tier.seconds_per_byte * self._incoming.block_bytes if tier else None for tier in found])

    def _fetch(self, job: FetchPages, mark: Any) -> int:
        copies, count = self._incoming, 0
        copies.wait_for(mark)
        for batch in copies.batches(job.pages):
            good = 0
            for page, parts in zip(batch, copies.buffers(batch), strict=True):
                if not self._read(page.key, parts):
                    break
                good += 1
            copies.upload(batch[:good])
            count += good
            if good < len(batch):
                break
        return count

    def _read(self, key: bytes, parts: Parts) -> bool:
        for tier in self._tiers:
            began = time.perf_counter()
            if tier.read(key, parts):
                measured = (time.perf_counter() - began) / sum(map(len, parts))
                tier.seconds_per_byte += (measured - tier.seconds_per_byte) / 8
                return True
        for part in parts:
            part[:] = 0  # what a damaged file held may not be finite
        return False

    def _store(self, job: StorePages, mark: Any) -> int:
        """From the last page to the first, so that the end of a prefix is dropped before its start."""
        copies, count = self._outgoing, 0
        copies.wait_for(mark)
        for batch in copies.batches(job.pages[::-1]):
            lacking = [page for page in batch if not all(tier.has(page.key) for tier in self._tiers)]
            buffers: dict[bytes, Parts] = {}
            if lacking:
                buffers = dict(zip((page.key for page in lacking), copies.buffers(lacking), strict=True))
                copies.download(lacking)
            for page in batch:
                for tier in self._tiers:
                    if not tier.touch(page.key) and page.key in buffers:
                        tier.write(page.key, buffers[page.key])
            count += len(lacking)
        return count

    def _clear(self) -> int:
        for tier in self._tiers:
            tier.clear()
        return 0
