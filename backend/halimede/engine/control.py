"""Pausing, sleeping and changing weights. `Control` says what state is wanted, and each replica follows between steps.

So a replica that restarts meanwhile comes back in the same state as the others.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from halimede.engine.queue import RequestQueue
from halimede.protocol.errors import Aborted, ErrorKind, LoadError, RequestError, shutting_down
from halimede.protocol.jobs import Residency
from halimede.protocol.weights import FIRST_VERSION, WeightUpdate

PauseMode = Literal["abort", "wait", "keep"]
Tag = Literal["weights", "kv_cache", "scheduling"]

_POLL_SECONDS = 0.002


@dataclass(frozen=True, eq=False)
class EngineState:
    admits: bool = True  # replicas take sequences from the queue
    runs: bool = True  # those that they have taken go on
    residency: Residency = field(default_factory=Residency)
    version: str = FIRST_VERSION
    cache_resets: int = 0


FIRST_STATE = EngineState()


class Controlled(Protocol):
    """A replica."""

    reached: tuple[EngineState, str | None] | None  # while it serves: with why it could not have that residency
    problem: str

    def wake(self) -> None: ...


class Control:
    """Any thread may call it, and calls take turns. Each raises RequestError or LoadError."""

    def __init__(self, check_source: Callable[[WeightUpdate | None], None] = lambda _: None) -> None:
        """`check_source` raises LoadError unless the files of these weights, or of the first ones, are as they were."""
        self.check_source, self._updates = check_source, itertools.count(1)
        self.wanted = FIRST_STATE
        self.paused = False
        self.asleep: frozenset[Tag] = frozenset()
        self.closed = False
        self._lock = threading.RLock()

    def attach(self, queue: RequestQueue, replicas: Sequence[Controlled]) -> None:
        self._queue, self._replicas = queue, replicas

    @property
    def halted(self) -> bool:
        """Whether requests wait for a call that may never come."""
        return self.paused or bool(self.asleep)

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        with self._changing():
            if mode != "keep":
                self._queue.paused = RequestError(ErrorKind.UNAVAILABLE, "generation is paused")
            self._halt(mode)
            self.paused = True
            self._want(cache_resets=self.wanted.cache_resets + clear_cache)

    def resume(self) -> None:
        with self._changing():
            self.paused = False

    def sleep(self, level: int, mode: PauseMode) -> None:
        with self._changing():
            self._halt(mode)
            if level:
                now = self.wanted.residency
                self._move(Residency(now.update, "host" if level == 1 and now.weights != "none" else "none", False))
            self.asleep |= {"weights", "kv_cache"} if level else {"scheduling"}

    def wake_up(self, tags: Sequence[Tag] | None) -> None:
        """Weights that were dropped are read only once they are needed, since an update usually comes first."""
        with self._changing():
            left = self.asleep.difference(tags, ["scheduling"]) if tags else frozenset()
            now = self.wanted.residency
            if not left:
                self._move(Residency(now.update))
            elif "weights" not in left and now.weights == "host":
                self._move(Residency(now.update, "device", False))
            self.asleep = left

    def reset_cache(self, running_too: bool) -> None:
        with self._changing():
            if running_too:
                self._halt("keep")
            self._want(cache_resets=self.wanted.cache_resets + 1)

    def update(self, update: WeightUpdate, version: str | None) -> None:
        """Requests that have started end on the old weights, unless they have been paused."""
        with self._changing():
            self._halt("wait")
            self._move(Residency(update, "none" if "weights" in self.asleep else "device", self.wanted.residency.cache))
            number = next(self._updates)
            self._want(version=version or str(number))

    def relabel(self, version: str) -> None:
        with self._changing():
            self._want(version=version)

    def abort_all(self) -> None:
        self._queue.abort_all(Aborted())
        for replica in self._replicas:
            replica.wake()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Afterwards it runs again, unless it is meant not to."""
        with self._lock:
            try:
                yield
            finally:
                self._queue.paused = self._queue.paused if self.paused else None
                if not (self.halted or self.closed):
                    self._want(admits=True, runs=True)

    def _halt(self, mode: PauseMode) -> None:
        """No sequence has any pages afterwards."""
        if mode == "abort":
            self._want(admits=False, runs=False)
            self.abort_all()
        elif mode == "wait" and self.wanted.runs:
            self._want(admits=False)
            while any(seq.owner for seq in list(self._queue.open.values())):
                self._doze()
        self._want(admits=False, runs=False)

    def _move(self, residency: Residency) -> None:
        """All replicas get it, or all go back. If they cannot, the engine sleeps with no weights."""
        before = self.wanted.residency
        if residency == before:
            return
        if before.weights == "none" and residency.weights != "none":
            self.check_source(residency.update)
        try:
            self._want(residency=residency)
            self._check_reached()
        except (LoadError, RequestError) as error:
            try:
                if before.update != residency.update and before.weights != "none":
                    self.check_source(before.update)
                self._want(residency=before)
                self._check_reached(all_serve=False)
            except LoadError as second:
                if isinstance(error, RequestError) and before.update != residency.update and not self.closed:
                    return self._want(residency=residency)  # a replica that is down can start only from the new files
                self.asleep |= {"weights", "kv_cache"}
                self._want(residency=Residency(before.update, "none", False))
                raise LoadError(f"{error}. The engine now sleeps, since the old weights are gone: {second}") from None
            raise

    def _check_reached(self, all_serve: bool = True) -> None:
        for replica in self._replicas:
            if (reached := replica.reached) is None and all_serve:
                raise RequestError(ErrorKind.UNAVAILABLE, f"a replica does not serve: {replica.problem}")
            if reached and reached[1]:
                raise LoadError(reached[1])

    def _want(self, **changes: Any) -> None:
        """Returns once every replica that serves has followed."""
        self.wanted = state = replace(self.wanted, **changes)
        for replica in self._replicas:
            replica.wake()
        while any((reached := replica.reached) and reached[0] is not state for replica in self._replicas):
            self._doze()

    def _doze(self) -> None:
        if self.closed:
            raise shutting_down()
        time.sleep(_POLL_SECONDS)
