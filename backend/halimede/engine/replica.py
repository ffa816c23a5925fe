"""Runs one replica's steps on a thread, watches that thread, and starts over when it or its executor is lost."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.engine.assembly import make_scheduler
from halimede.engine.control import FIRST_STATE, Control, EngineState
from halimede.engine.fuse import Fuse
from halimede.engine.gate import Gate, run_job
from halimede.engine.loop import StepLoop
from halimede.engine.queue import RequestQueue
from halimede.engine.scheduler import Scheduler
from halimede.protocol.errors import DeviceLost, ErrorKind, LoadError, RequestError
from halimede.protocol.histogram import Histogram
from halimede.protocol.jobs import Residency
from halimede.protocol.request import EngineStats
from halimede.protocol.step import Capabilities, Executor, Footprint

STOP_SECONDS = 5.0  # how long a step thread is given to end, before it is left behind
MAX_RETRY_SECONDS = 10.0
POLL_SECONDS, _HALTED_SECONDS = 0.01, 0.1


StartExecutor = Callable[[int, Fuse], Executor]
"""Loads the model for the replica with the given index. It is called on the thread that will run the steps."""

MakeGate = Callable[[Scheduler, Executor, EngineStats], Gate]


class Replica:
    def __init__(
        self,
        index: int,
        config: EngineConfig,
        queue: RequestQueue,
        start: StartExecutor,
        changed: Callable[[], None],
        gates: list[MakeGate],
        control: Control,
    ) -> None:
        self.loaded: Future[tuple[Capabilities, Footprint]] = Future()  # the outcome of the first start
        self.scheduler: Scheduler | None = None  # while it serves
        self.executor: Executor | None = None  # likewise
        self.reached: tuple[EngineState, str | None] | None = None  # see `Controlled`
        self.totals, self.gaps, self.footprint = EngineStats(), Histogram(), Footprint()
        self.problem = ""  # why it last stopped serving
        self.stuck: threading.Thread | None = None  # a step thread that would not end
        self.lost = False  # its device cannot be used again by this process
        self._index = index
        self._config = config
        self._queue = queue
        self._start, self._gates, self._control = start, gates, control
        self._changed = changed
        self._busy_since: float | None = None
        self._lock = threading.Lock()
        self._fuse = Fuse()
        self._stopping = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name=f"halimede-watch-{index}", daemon=True)
        self._supervisor.start()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        self._fuse.blow("the engine is shutting down")

    def wake(self) -> None:
        if scheduler := self.scheduler:
            scheduler.wake()

    @property
    def busy(self) -> bool:
        return bool((scheduler := self.scheduler) and any(gate.busy for gate in scheduler.gates))

    def join(self) -> None:
        if threading.current_thread() is not self._supervisor:
            self._supervisor.join()

    def _supervise(self) -> None:
        retry, timeout = 0.0, self._config.step_timeout
        while not self._stopping.wait(retry):
            with self._lock:
                if self._stopping.is_set():
                    return
                fuse = self._fuse = Fuse()
            born, self._busy_since = time.monotonic(), None
            thread = threading.Thread(target=self._live, args=(fuse,), name=f"halimede-step-{self._index}", daemon=True)
            thread.start()
            while not fuse.wait(min(timeout / 4, 5)):
                if (since := self._busy_since) is not None and time.monotonic() - since > timeout:
                    fuse.blow(f"a step did not end within step_timeout ({timeout:g} s)")
            self._retire(fuse)
            thread.join(min(timeout, STOP_SECONDS))
            if thread.is_alive():
                self.stuck = thread
            if not self.loaded.done() or self.loaded.exception() or self.lost:
                return
            stable = time.monotonic() - born > MAX_RETRY_SECONDS
            retry = 0.0 if stable else min(2 * retry + 0.05, MAX_RETRY_SECONDS)

    def _retire(self, fuse: Fuse) -> None:
        with self._lock:
            scheduler, self.scheduler, self.problem = self.scheduler, None, str(fuse.reason)
            self.executor = self.reached = None
        if self.loaded.done() and not self.loaded.exception() and not self._stopping.is_set():
            logger.error("Replica {} stopped serving and will restart: {}", self._index, fuse.reason)
        if scheduler:
            self._queue.dismiss(scheduler, RequestError(ErrorKind.UNAVAILABLE, self.problem))
            self._changed()

    def _live(self, fuse: Fuse) -> None:
        executor, gates = None, list[Gate]()
        try:
            executor = self._start(self._index, fuse)
            self.footprint, scheduler = executor.footprint, self._make_scheduler(executor, gates)
            with self._serving(fuse):
                self.scheduler, self.executor, self.reached = scheduler, executor, (FIRST_STATE, None)
                self._queue.enlist(scheduler)
                if self.loaded.done():
                    self.totals.restarts += 1
                    logger.info("Replica {} serves again", self._index)
                else:
                    self.loaded.set_result((executor.capabilities, executor.footprint))
            self._changed()
            self._run(executor, scheduler, gates, fuse)
        except BaseException as error:
            self.lost = isinstance(error, DeviceLost)
            if not self.loaded.done():
                self.loaded.set_exception(error)
            elif executor and not fuse.reason:
                logger.error("The step thread of replica {} failed:\n{}", self._index, traceback.format_exc())
            fuse.blow(f"the engine failed: {type(error).__name__}: {error}")
        finally:
            _close_all(gates)
            if executor:
                executor.close()

    @contextmanager
    def _serving(self, fuse: Fuse) -> Iterator[None]:
        """For changes that must not come after `_retire`."""
        with self._lock:
            if fuse.reason:
                raise RuntimeError(fuse.reason)
            yield

    def _make_scheduler(self, executor: Executor, gates: list[Gate]) -> Scheduler:
        """`gates` gets those that must be closed."""
        scheduler = make_scheduler(self._config, executor, self._queue, self.totals, gaps=self.gaps)
        gates += scheduler.gates
        for make in self._gates:
            gates.append(make(scheduler, executor, self.totals))
        scheduler.gates = gates.copy()
        return scheduler

    def _run(self, executor: Executor, scheduler: Scheduler, gates: list[Gate], fuse: Fuse) -> None:
        loop, state, problem = StepLoop(scheduler, executor), FIRST_STATE, None
        # After a restart it has whichever weights were wanted at that moment.
        residency = None if self.totals.restarts and not self._config.kv_transfer_config else state.residency
        while not fuse.reason:
            self._busy_since = time.monotonic()
            if (wanted := self._control.wanted) is not state:
                loop.drain()
                if wanted.residency != residency:
                    scheduler, problem = self._move(wanted.residency, executor, loop, scheduler, gates, fuse)
                    loop = StepLoop(scheduler, executor)
                if problem and wanted.runs:
                    raise LoadError(problem)
                scheduler.follow(wanted.admits, wanted.runs, wanted.version)
                if wanted.cache_resets != state.cache_resets:
                    scheduler.pool.forget_cache()
                with self._serving(fuse):
                    state, residency, self.reached = wanted, wanted.residency, (wanted, problem)
            if loop.turn():
                continue
            if self._control.wanted is not state:  # the turn has taken its wake-up
                continue
            if scheduler.stalled:
                self._queue.doze(scheduler, POLL_SECONDS if state.runs else _HALTED_SECONDS)
            else:
                self._busy_since = None
                self._queue.wait(scheduler)

    def _move(
        self, residency: Residency, executor: Executor, loop: StepLoop, old: Scheduler, gates: list[Gate], fuse: Fuse
    ) -> tuple[Scheduler, str | None]:
        """A new scheduler knows of no block, draft, image or adapter from before. Also gives why the move failed."""
        old.follow(admits=False, runs=False, version="")
        while loop.turn():  # so that the runner's slots are empty
            pass
        _close_all(gates)
        self._busy_since, problem = None, None
        try:
            run_job(executor, residency)
        except LoadError as error:
            problem = str(error)
        scheduler = self._make_scheduler(executor, gates)
        with self._serving(fuse):
            scheduler.take_over(old)
            self.scheduler = scheduler
        return scheduler, problem


def _close_all(gates: list[Gate]) -> None:
    while gates:
        gates.pop().close()
