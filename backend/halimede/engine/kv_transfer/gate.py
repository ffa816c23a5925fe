"""One replica's transfers of pages to and from other servers.

The pool is touched only on the scheduler's thread, and the network only on the connector's loop.
"""

import asyncio
import time
import zlib
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec
from loguru import logger

from halimede.config.kv_transfer import TransferSettings
from halimede.engine.blocks import Place
from halimede.engine.fetching import FetchingGate
from halimede.engine.gate import run_job
from halimede.engine.kv_transfer.bootstrap import (
    BootstrapClient,
    BootstrapServer,
    Lease,
    LeaseOffer,
    Mismatch,
    TransferFailed,
)
from halimede.engine.scheduler import Scheduler
from halimede.engine.sequence import Sequence
from halimede.engine.swap import Key
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.jobs import DescribeCache, PageCopy, ReceiveBlocks
from halimede.protocol.request import EngineOutput, EngineStats, Transfer
from halimede.protocol.step import Executor


@dataclass(eq=False)
class _Pull:
    seq: Sequence
    transfer: Transfer
    source: tuple[str, int]
    copied: "Future[tuple[str | None, list[int]]]" = field(default_factory=Future)  # the cause, and each rank's bytes
    pinned: dict[Place, int] = field(default_factory=dict)  # the pages that it had, and those that are being filled
    missing: dict[Place, Key] = field(default_factory=dict)
    began: float = 0.0


class TransferGate(FetchingGate):
    def __init__(
        self,
        settings: TransferSettings,
        loop: asyncio.AbstractEventLoop,
        server: BootstrapServer,
        client: BootstrapClient,
        scheduler: Scheduler,
        executor: Executor,
        totals: EngineStats,
    ) -> None:
        self._settings, self._loop, self._server, self._client = settings, loop, server, client
        super().__init__(scheduler, executor, totals)
        self._claimed: deque[tuple[_Pull, LeaseOffer]] = deque()  # waiting for room
        self._arriving: set[Key] = set()
        self._settled: list[Sequence] = []
        self._tasks: set[Future[None]] = set()
        ranks = run_job(executor, DescribeCache())
        self.facts = ranks[0].facts
        self._regions = zlib.compress(msgspec.msgpack.encode([rank.region for rank in ranks]))
        totals.kv_leases = 0

    def holds(self, seq: Sequence) -> bool:
        if not (seq.transfer and seq.transfer.source):
            return False
        pull, seq.transfer = _Pull(seq, seq.transfer, seq.transfer.source), None
        # Prompt logprobs need every token to be run here.
        wanted = seq.prompt_scores is None and self._pool.lookup(seq) < self._pool.resume_point(seq.prompt_length)
        task = asyncio.run_coroutine_threadsafe(self._pull(pull) if wanted else self._decline(pull), self._loop)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return wanted

    def poll(self) -> list[Sequence]:
        self._run_posted()
        # Pages that have arrived are not pinned, so their sequences start before room is made for more.
        while self._claimed and not (self._settled or self._scheduler.waiting) and self._make_room(*self._claimed[0]):
            self._claimed.popleft()
        settled, self._settled = self._settled, []
        return settled

    def ended(self, seq: Sequence, output: EngineOutput) -> None:
        if not seq.transfer or seq.transfer.source or output.error:
            return
        pool, position = self._pool, self._pool.resume_point(seq.prompt_length)
        pinned, missing = pool.lend(seq, position)
        if missing:  # a checkpoint was evicted before the prompt ended
            return pool.give_back(pinned)
        pages = [(*place, pool.blocks_of(page)) for place, page in pinned.items()]
        lease = Lease(position, pages, self._regions, self, partial(self._post, self._end_lease, pinned))
        self._totals.kv_leases += 1
        self._loop.call_soon_threadsafe(self._server.offer, seq.transfer.key, lease)

    def close(self) -> None:
        for task in self._tasks.copy():
            task.cancel()
        with suppress(RuntimeError):  # a step thread that was left behind may outlive the loop
            self._loop.call_soon_threadsafe(self._server.revoke, self)

    def _end_lease(self, pinned: dict[Place, int], expired: bool) -> None:
        self._pool.give_back(pinned)
        self._totals.kv_leases -= 1
        self._totals.kv_leases_expired += expired

    async def _decline(self, pull: _Pull) -> None:
        with suppress(TransferFailed):
            await self._client.release(pull.source, pull.transfer.key)

    async def _pull(self, pull: _Pull) -> None:
        source, key = pull.source, pull.transfer.key
        try:
            offer = await self._client.claim(source, key, pull.transfer.ordered, lambda: not pull.seq.ended)
            self._post(self._claimed.append, (pull, offer))
            error, sizes = await asyncio.shield(asyncio.wrap_future(pull.copied))
            if error:
                raise TransferFailed(error)
            if not await self._client.release(source, key, offer.token) and pull.missing:
                raise TransferFailed("its lease ended before the blocks had been read")
        except TransferFailed as failure:
            self._post(self._settle, pull, failure, 0)
            await self._decline(pull)
        else:
            self._post(self._settle, pull, None, sum(sizes))

    def _make_room(self, pull: _Pull, offer: LeaseOffer) -> bool:
        """Set pages aside for what the pool lacks, and have them filled. False if that has to wait."""
        seq, pool = pull.seq, self._pool
        if seq.ended:
            pull.copied.set_result((None, []))
            return True
        if not pool.fits(seq, pool.lookup(seq)):
            return False
        pinned, missing = self._lend(seq, pool.resume_point(seq.prompt_length))
        if not self._has_room(missing) or not self._arriving.isdisjoint(missing.values()):
            pool.give_back(pinned)
            return False
        pull.pinned, theirs = pinned, {(group, place): blocks for group, place, blocks in offer.pages}
        if not missing or not missing.keys() <= theirs.keys():
            pull.copied.set_result(("it offers other blocks than the prompt needs" if missing else None, []))
            return True
        pinned |= {place: pool.set_aside(place[0]) for place in missing}
        pull.missing, pull.began = missing, time.monotonic()
        self._arriving.update(missing.values())
        pages = [PageCopy(place[0], theirs[place], pool.blocks_of(pinned[place])) for place in missing]
        job = ReceiveBlocks(offer.regions, offer.position, pages)
        begin = partial(self._executor.begin, job, lambda error, sizes: pull.copied.set_result((error, sizes)))
        if pool.host.pending:  # what the blocks held must first move to host space, with the next plan
            self._post(begin)
        else:
            begin()
        return True

    def _settle(self, pull: _Pull, failure: TransferFailed | None, size: int) -> None:
        """No rank writes to the pull's pages any more."""
        seq, totals = pull.seq, self._totals
        self._arriving.difference_update(pull.missing.values())
        if failure is None and pull.missing:
            for place, key in pull.missing.items():
                self._pool.cache(key, pull.pinned[place])
            totals.kv_transfers += 1
            totals.kv_transfer_bytes += size
            totals.kv_transfer_seconds += time.monotonic() - pull.began
        self._pool.give_back(pull.pinned)
        self._settled.append(seq)
        if failure is None or seq.ended:
            return
        totals.kv_transfer_failures += 1
        mismatch = isinstance(failure, Mismatch)
        problem = "the prefiller at {}:{} ".format(*pull.source)
        problem += f"does not match this server: {failure}" if mismatch else f"gave no KV blocks: {failure}"
        if self._settings.recomputes and not mismatch:
            logger.warning("A prompt is computed here, since {}", problem)
        else:
            logger.error("A request failed, since {}", problem)
            seq.abort = seq.abort or RequestError(ErrorKind.INTERNAL if mismatch else ErrorKind.UNAVAILABLE, problem)
