"""The engine as front ends see it: requests in, streams of outputs back."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.lora import lora_limits
from halimede.engine.adapters import AdapterGate
from halimede.engine.admission import make_sequence
from halimede.engine.control import Control
from halimede.engine.gate import run_job
from halimede.engine.offload import OffloadGate
from halimede.engine.queue import RequestQueue
from halimede.engine.replica import MakeGate, Replica, StartExecutor
from halimede.engine.sequence import Sequence
from halimede.protocol.cache import token_capacity
from halimede.protocol.errors import ErrorKind, RequestError, cancelled, timed_out
from halimede.protocol.histogram import Counts, Histogram
from halimede.protocol.jobs import Job
from halimede.protocol.request import Adapter, EngineOutput, EngineRequest, EngineStats, Outbox
from halimede.protocol.step import Footprint

if TYPE_CHECKING:
    from halimede.engine.kv_transfer.connector import Connector

_STORE_SECONDS = 3.0  # that a shutdown waits for blocks on their way to a cache tier


@dataclass(order=True, slots=True)
class _Alarm:
    when: float
    ring: Callable[[], None] = field(compare=False)
    wanted: Callable[[], bool] = field(compare=False)


class Engine:
    """Every method is thread-safe, and every request that is accepted ends exactly once."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        start: StartExecutor,
        stop: Callable[[], None] | None = None,
        connector: "Connector | None" = None,
        control: Control | None = None,
    ) -> None:
        """Blocks until every replica serves, and raises what stopped one from loading. `close` ends with `stop`."""
        self.on_close, self.connector = [stop] if stop else [], connector
        self.config = config
        self.checkpoint = checkpoint
        self._queue = RequestQueue(config.max_queue_size)
        self._ids = itertools.count()
        self._tickets = itertools.count()
        self._alarms: list[_Alarm] = []  # a heap of deadlines, and of cancellations at time 0
        self._kept_alarms = 0  # by the last pruning
        self._clock = threading.Condition()
        self._closing = self._closed = False
        self._timer = threading.Thread(target=self._keep_time, name="halimede-timer", daemon=True)
        gates: list[MakeGate] = [connector.gate] if connector else []
        if limits := lora_limits(config, checkpoint):
            gates.append(partial(AdapterGate, limits.slots))
        if config.offloads:
            gates.append(OffloadGate)
        self.control = control or Control()
        self._replicas = [
            Replica(index, config, self._queue, start, self._wake, gates, self.control)
            for index in range(config.data_parallel_size)
        ]
        self.control.attach(self._queue, self._replicas)
        try:
            loads = [load.result() for load in as_completed(replica.loaded for replica in self._replicas)]
        except BaseException:
            self.close()
            raise
        self.capacity = min(token_capacity(can.cache_groups(config.block_size), can.num_blocks) for can, _ in loads)
        self.footprint = loads[0][1]
        self._timer.start()
        logger.info("{}", _summary(config, loads[0][1], self.capacity, loads[0][0].num_blocks))
        if self.capacity < checkpoint.max_model_len - 1:
            logger.warning(
                "The KV cache holds {} tokens, less than max_model_len ({}): longer requests will be refused",
                self.capacity,
                checkpoint.max_model_len,
            )

    @property
    def ready(self) -> bool:
        """Whether a replica serves. While none does, requests wait for up to `recovery_timeout`."""
        return self._queue.served

    @property
    def dead(self) -> bool:
        """Whether it needs a new process: every replica has lost its device, or left a hung thread behind."""
        return all(replica.lost or (replica.stuck and replica.stuck.is_alive()) for replica in self._replicas)

    @property
    def promised_bytes(self) -> int:
        """The RAM that its KV cache has not touched yet, and will."""
        serving = [(replica.scheduler, replica.footprint) for replica in self._replicas]
        return sum(each.pool.untouched * footprint.lazy_block_bytes for each, footprint in serving if each)

    def ticket(self) -> int:
        """A call's place in the order of arrival."""
        return next(self._tickets)

    def submit(self, request: EngineRequest, outbox: Outbox) -> int:
        """Queue a request and return its id. If this raises RequestError, `outbox` stays empty."""
        request = replace(request, ticket=self.ticket()) if request.ticket is None else request
        seq = make_sequence(next(self._ids), request, outbox, self.config, self.checkpoint, self.capacity)
        try:
            self._queue.put(seq, continues=request.beam_step > 1)
        finally:  # only now does "not open" mean that it has ended, or was refused
            if self.connector:
                self.connector.expect(seq, partial(self._queue.open.__contains__, seq.id))
        if request.timeout is not None:
            self._expire_at(time.monotonic() + min(request.timeout, threading.TIMEOUT_MAX), seq.id)
        return seq.id

    def examine(self, request: EngineRequest) -> Sequence:
        """What `submit` would queue, or its refusal."""
        return make_sequence(-1, request, Outbox(lambda _: None), self.config, self.checkpoint, self.capacity)

    def on_every_replica(self, job: Callable[[int], Job[Any]]) -> None:
        """Runs the job that is made for each one's number, all at once. Raises LoadError or RequestError."""
        executors = [replica.executor for replica in self._replicas if replica.executor]
        if len(executors) < len(self._replicas):
            raise RequestError(ErrorKind.UNAVAILABLE, "a replica does not serve")
        with ThreadPoolExecutor(len(executors)) as threads:
            list(threads.map(run_job, executors, map(job, itertools.count())))

    def cancel(self, request_id: int, error: RequestError | None = None) -> None:
        """End a request within a step, by default with ErrorKind.CANCELLED. Nothing happens if it has ended."""
        if seq := self._queue.open.get(request_id):
            seq.abort = seq.abort or error or cancelled()
            if not seq.started:
                self._expire_at(0, seq.id)

    def check_adapter(self, adapter: Adapter) -> list[list[str]]:
        """What each rank of a replica says of an adapter. It waits for them, and raises LoadError or RequestError."""
        gates = (gate for each in self._replicas if (scheduler := each.scheduler) for gate in scheduler.gates)
        if (gate := next((gate for gate in gates if isinstance(gate, AdapterGate)), None)) is None:
            raise RequestError(ErrorKind.UNAVAILABLE, "no replica serves")
        return gate.check(adapter)

    def adapters_in_use(self) -> list[tuple[Adapter, bool]]:
        """Of each open request that has one, with whether that is running."""
        return [(seq.adapter, seq.slot >= 0) for seq in list(self._queue.open.values()) if seq.adapter]

    def set_alarm(self, when: float, ring: Callable[[], None], wanted: Callable[[], bool]) -> None:
        """Call `ring` at this time.monotonic(), if it is still `wanted`. Neither may block."""
        with self._clock:
            if len(self._alarms) > 64 + 2 * self._kept_alarms:  # most are for requests that ended in time
                self._alarms = sorted(alarm for alarm in self._alarms if alarm.wanted())
                self._kept_alarms = len(self._alarms)
            heapq.heappush(self._alarms, alarm := _Alarm(when, ring, wanted))
            if self._alarms[0] is alarm:
                self._clock.notify()

    def stats(self) -> EngineStats:
        stats = EngineStats(*(sum(getattr(r.totals, f.name) for r in self._replicas) for f in fields(EngineStats)))
        stats.waiting = len(self._queue)
        for replica in self._replicas:
            if scheduler := replica.scheduler:
                stats.waiting += len(scheduler.waiting)
                stats.running += len(scheduler.running)
                stats.blocks_total += scheduler.pool.size
                stats.blocks_used += scheduler.pool.used
                stats.blocks_cached += scheduler.pool.cached
        return stats

    @property
    def held_for_others(self) -> int:
        """Prompts whose blocks another server has yet to collect."""
        return sum(replica.totals.kv_leases for replica in self._replicas if replica.scheduler)

    def gaps(self) -> Counts:
        """Of the time between two outputs of a request."""
        return Histogram.counts(*(replica.gaps for replica in self._replicas))

    def close(self, drain_seconds: float = 0) -> None:
        """Refuse new requests, let the open ones run for `drain_seconds`, fail the rest and free the model."""
        error = RequestError(ErrorKind.UNAVAILABLE, "the engine is shutting down")
        with self._clock:
            self._closing = True
            self._queue.refuse(error)
        drain_seconds = 0 if self.control.halted else drain_seconds
        drained_by = time.monotonic() + drain_seconds
        self._queue.drain(drain_seconds)
        if self.connector:
            self.connector.drain(drained_by - time.monotonic())
        stored_by = time.monotonic() + _STORE_SECONDS
        while any(replica.busy for replica in self._replicas) and time.monotonic() < stored_by:
            time.sleep(0.01)
        self.control.closed = True
        for replica in self._replicas:
            replica.stop()
        for replica in self._replicas:
            replica.join()
        self._queue.fail_waiting(error)
        self._closed = True
        self._wake()
        if self.connector:
            self.connector.close()
        while self.on_close:
            self.on_close.pop()()

    def _wake(self) -> None:
        with self._clock:
            self._clock.notify()

    def _expire_at(self, when: float, seq_id: int) -> None:
        self.set_alarm(when, lambda: self._expire(seq_id), lambda: seq_id in self._queue.open)

    def _keep_time(self) -> None:
        """Ends waiting requests on time, also during a long step or while no replica serves."""
        give_up, outage = None, None
        while True:
            with self._clock:
                if self._closed:
                    return
                now, due = time.monotonic(), []
                while self._alarms and self._alarms[0].when <= now:
                    due.append(heapq.heappop(self._alarms))
                if self._closing or any(replica.scheduler for replica in self._replicas):
                    give_up, outage = None, None
                elif give_up is None:
                    give_up = now + self.config.recovery_timeout
                lapsed = outage is None and give_up is not None and give_up <= now
                if lapsed:
                    outage = RequestError(ErrorKind.UNAVAILABLE, f"no replica serves: {self._replicas[0].problem}")
                if not self._closing:
                    self._queue.refuse(outage)
                if not due and not lapsed:
                    times = [alarm.when for alarm in self._alarms[:1]] + ([give_up] if give_up and not outage else [])
                    self._clock.wait(min(min(times) - now, 3600) if times else None)
            for alarm in due:
                if alarm.wanted():
                    alarm.ring()
            if lapsed and outage:
                self._queue.fail_waiting(outage)

    def _expire(self, seq_id: int) -> None:
        if seq := self._queue.open.get(seq_id):
            seq.abort = seq.abort or timed_out()
            if self._queue.claim(seq):
                self._queue.end(seq, EngineOutput(error=seq.abort))


def _summary(config: EngineConfig, loaded: Footprint, capacity: int, blocks: int) -> str:
    ranks, replicas = config.ranks, config.data_parallel_size
    where = f"{loaded.device} ({loaded.kernels} kernels{f', {ranks} ranks' * (ranks > 1)})"
    weights = f"{loaded.weight_bytes / 2**20:,.0f} MiB of {loaded.dtype} weights"
    each = f", in each of {replicas} replicas" * (replicas > 1)
    size = f"{blocks * loaded.block_bytes:,} bytes" + " on each rank" * (ranks > 1)
    cache = f"a {loaded.cache_dtype} KV cache of {capacity:,} tokens ({size})"
    return f"Loaded {config.model} on {where}: {weights}, and {cache}{each}"
