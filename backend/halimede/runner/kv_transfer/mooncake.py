"""One rank's Mooncake transfer engine: others read its KV pool through it, and it reads theirs.

Mooncake cannot cancel a read, and one that has timed out may still be written later. So reads land in slots at the end
of the pool, which no sequence is ever given. Our own code copies them into pages, and a slot is used again only once
Mooncake has ended every read into it. RDMA and a GPU's memory have never been run.
"""

import os
import queue
import socket
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import psutil
import torch

from halimede.config.kv_transfer import TransferSettings, has_rdma
from halimede.kernels.staging import select_device, upload
from halimede.kernels.weights.formats import dtype_name
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import CacheDescription, DescribeCache, JobDone, ReceiveBlocks, answer
from halimede.runner.kv_transfer.cache_map import CacheMap, Move, map_cache, plan_moves
from halimede.runner.loading.native import NativeModel
from halimede.runner.step.base import Step

_READS = 512  # in flight; past about twice as many, Mooncake's TCP transport refuses a peer's
_POLL_SECONDS = 0.0005  # Mooncake's own waits spin, and would take a core from the steps
_PENDING, _DONE = 0, 1
_TIMED_OUT = -2  # and not ended


def engine_class(settings: TransferSettings) -> Any:
    """Raises LoadError if Mooncake cannot work here."""
    if settings.protocol == "tcp":
        os.environ["MC_FORCE_TCP"] = "1"
    elif not has_rdma():
        raise LoadError("kv_transfer_config: mooncake_protocol is rdma, but this machine has no RDMA device; give tcp")
    os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
    for name in ("MC_TCP_STATUS_TIMEOUT_SEC", "MC_TCP_PROGRESS_TIMEOUT_SEC", "MC_HANDSHAKE_CONNECT_TIMEOUT"):
        os.environ.setdefault(name, str(round(settings.timeout) + 1))
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        advice = "Without CUDA, use the extra [mooncake-cpu]. Both builds need libibverbs, libnuma and libcurl"
        raise LoadError(f"kv_transfer_config: Mooncake does not load: {error}. {advice}") from None
    return TransferEngine


def open_engine(settings: TransferSettings, host: str) -> Any:
    engine, earlier = engine_class(settings)(), _open_listeners()
    if status := engine.initialize(host, "P2PHANDSHAKE", settings.protocol, ""):
        raise LoadError(f"kv_transfer_config: Mooncake did not start on {host} over {settings.protocol} ({status})")
    if host == "localhost" or host.startswith("127."):
        _keep_to_loopback(earlier)
    return engine


def _open_listeners() -> set[int]:
    """The descriptors of this process's sockets that listen on every interface."""
    connections = psutil.Process().net_connections("tcp")
    return {each.fd for each in connections if each.status == "LISTEN" and each.laddr.ip in ("0.0.0.0", "::")}


def _keep_to_loopback(earlier: set[int]) -> None:
    """Mooncake has no setting for the address that it listens on, so its sockets are tied to the device afterwards."""
    for descriptor in _open_listeners() - earlier:
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:
                advice = "use Linux 5.7 or later, or give this machine's address as kv_ip on a trusted network"
                raise LoadError(
                    f"kv_transfer_config: Mooncake cannot be kept to loopback ({error}); {advice}"
                ) from None


class _Region(msgspec.Struct):
    """A rank's cache, as another server's ranks find it."""

    address: str  # of its transfer engine
    base: int
    cache_map: CacheMap


class CacheLink:
    def __init__(self, settings: TransferSettings, host: str, step: Step, blocks: int) -> None:
        """The cache has the landing slots after its first `blocks`."""
        model = step.model
        assert isinstance(model, NativeModel)
        self._settings, self._engine, (self._cache,) = settings, open_engine(settings, host), step.compiled.caches
        self._groups, self._turn, self._map = (
            model.kernels.batch.groups,
            step.parallel.tp_rank,
            map_cache(model.decoder),
        )
        if status := self._engine.batch_register_memory([self._cache.data_ptr()], [self._cache.nbytes]):
            raise LoadError(f"kv_transfer_config: Mooncake could not register the KV cache ({status})")
        region = _Region(f"{host}:{self._engine.get_rpc_port()}", self._cache.data_ptr(), self._map)
        kinds = [(group.span, group.reach if group.bounded else "all") for group in self._groups]
        facts = {
            "block_size": str(model.kernels.batch.block_size),
            "kv_cache_dtype": dtype_name(model.platform.precision.cache),
            "dtype": dtype_name(model.platform.precision.weights),
            "the cache's layout": model.kernels.layout.name,
            "the tokens in each kind of page, and those read back": str(kinds),
        }
        self._description = CacheDescription(facts, msgspec.msgpack.encode(region))
        self._slots: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        if settings.consumes:
            for slot in self._cache[blocks:].view(settings.workers, -1):
                self._slots.put(slot)
        self._workers = ThreadPoolExecutor(settings.workers, "halimede-receive", select_device, (self._cache.device,))
        self._moved_at = 0.0
        self._peer, self._moves = lru_cache(64)(_read_regions), lru_cache(64)(self._plan)

    def describe(self, job: DescribeCache, done: JobDone[CacheDescription]) -> None:
        done(None, [self._description])

    def receive(self, job: ReceiveBlocks, done: JobDone[int]) -> None:
        queued_at = time.monotonic()

        def work() -> int:
            if time.monotonic() - max(queued_at, self._moved_at) > self._settings.timeout:
                raise TimeoutError("earlier transfers have stalled")
            return self._receive(job)

        self._workers.submit(answer, work, done)

    def close(self) -> None:
        """Mooncake stops, with its listeners, before the memory that it reads and writes can go."""
        self._engine = None
        self._workers.shutdown(cancel_futures=True)
        self._moves.cache_clear()

    def _plan(self, regions: bytes, group: int, end: int) -> list[Move]:
        theirs = [peer.cache_map for peer in self._peer(regions)]
        return plan_moves(self._map, theirs, group, end, self._groups[group].replay, self._turn)

    def _receive(self, job: ReceiveBlocks) -> int:
        peers, reads, total = self._peer(job.regions), list[int](), 0
        try:
            slot = self._slots.get(timeout=self._settings.timeout)
        except queue.Empty:
            raise TimeoutError("earlier transfers have stalled") from None
        try:
            for index, group in enumerate(self._groups):
                pages = [page for page in job.pages if page.group == index]
                if not pages:
                    continue
                theirs, ours = np.array([page.theirs for page in pages]), np.array([page.ours for page in pages])
                end = job.position % (self._map.ring * peers[0].cache_map.ring) if group.recurrent else 0
                for move in self._moves(job.regions, index, end):
                    if not (most := min(len(slot) // move.size, _READS // self._settings.workers)):
                        raise MemoryError(f"its blocks of {move.size} bytes are too large for this server's ranks")
                    peer = peers[move.rank]
                    starts = peer.base + move.start + theirs[:, move.table_row] * peer.cache_map.block_bytes
                    for first in range(0, len(ours), most):
                        self._read(peer.address, starts[first : first + most].tolist(), move.size, slot, reads)
                        self._copy(move, slot, ours[first : first + most])
                    total += len(ours) * move.size
        finally:
            if reads:
                threading.Thread(target=self._outlast, args=(reads, slot), daemon=True).start()
            else:
                self._slots.put(slot)
        return total

    def _read(self, peer: str, starts: list[int], size: int, slot: torch.Tensor, reads: list[int]) -> None:
        """Fill the slot. If this raises, `reads` has those that Mooncake has not ended."""
        deadline = time.monotonic() + self._settings.timeout
        for index, start in enumerate(starts):
            read = self._engine.batch_transfer_async_read(peer, [slot.data_ptr() + index * size], [start], [size])
            if not read:
                raise ConnectionError(f"Mooncake cannot reach its rank at {peer}")
            reads.append(read)
        while reads:
            if (status := self._engine.transfer_check_status(reads[-1])) in (_PENDING, _TIMED_OUT):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"its rank at {peer} sent too little in {self._settings.timeout:g} s")
                time.sleep(_POLL_SECONDS)
                continue
            reads.pop()
            if status != _DONE:
                raise ConnectionError(f"Mooncake's read from its rank at {peer} failed")
        self._moved_at = time.monotonic()

    def _outlast(self, reads: list[int], slot: torch.Tensor) -> None:
        while reads and (engine := self._engine):
            if engine.transfer_check_status(reads[-1]) in (_PENDING, _TIMED_OUT):
                time.sleep(0.05)
            else:
                reads.pop()
        self._slots.put(slot)

    def _copy(self, move: Move, slot: torch.Tensor, blocks: np.ndarray) -> None:
        cache, device = self._cache.view(-1, move.unit), self._cache.device
        landed = slot[: len(blocks) * move.size].view(len(blocks), -1, move.unit)
        targets = blocks[:, move.table_rows] * (self._map.block_bytes // move.unit) + move.targets
        if device.type == "cpu":  # torch's copies would wake a second pool of threads
            cache.numpy()[targets] = landed.numpy()[:, move.sources]
            return
        cache[upload(targets, device)] = landed[:, upload(move.sources, device)]  # in order with the steps
        torch.get_device_module(device).current_stream().synchronize()


def _read_regions(regions: bytes) -> list[_Region]:
    parts = msgspec.msgpack.decode(zlib.decompress(regions), type=list[bytes])
    return [msgspec.msgpack.decode(part, type=_Region) for part in parts]
