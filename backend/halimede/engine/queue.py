"""The one queue that all replicas draw on, and the register of open jobs. Every method is thread-safe."""

import bisect
import threading
from typing import Protocol

from halimede.engine.job import Job
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.request import Output


class Taker(Protocol):
    """A replica's scheduler, as the queue sees it."""

    def bid(self, job: Job, ahead: int) -> tuple[bool, int]:
        """How badly it is placed to run `job` after `ahead` others. The lowest bid gets the job."""


class Dismissed(Exception):
    """A scheduler asked for work after its replica had been given up."""


class JobQueue:
    def __init__(self, capacity: int) -> None:
        self.open: dict[int, Job] = {}
        self._capacity = capacity
        self._changed = threading.Condition()
        self._shared: list[Job] = []  # sorted, the most urgent first
        self._routed: dict[Taker, list[Job]] = {}  # per serving replica: jobs left for its next step
        self._refusal: RequestError | None = None

    def __len__(self) -> int:
        with self._changed:
            return len(self._shared) + sum(map(len, self._routed.values()))

    @property
    def served(self) -> bool:
        return bool(self._routed) and self._refusal is None

    def put(self, job: Job) -> None:
        with self._changed:
            if self._refusal:
                raise RequestError(self._refusal.kind, self._refusal.message)
            if len(self) >= self._capacity:
                raise RequestError(ErrorKind.OVERLOADED, f"{self._capacity} requests are already waiting")
            self.open[job.id] = job
            bisect.insort(self._shared, job)
            self._changed.notify_all()

    def first(self, taker: Taker) -> Job | None:
        """The most urgent job that is for `taker`. Those ahead of it that suit another replica better go there."""
        if not self._shared and not self._routed.get(taker):  # the usual case in a step, and it needs no lock
            return None
        with self._changed:
            if taker not in self._routed:
                return None
            while self._shared and len(self._routed) > 1:
                job = self._shared[0]
                bids = {other: other.bid(job, len(ahead)) for other, ahead in self._routed.items()}
                best = min(bids, key=bids.__getitem__)
                if bids[best] == bids[taker] or bids[best][0]:
                    break
                bisect.insort(self._routed[best], self._shared.pop(0))
                self._changed.notify_all()
            return min(self._shared[:1] + self._routed[taker][:1], default=None)

    def claim(self, job: Job, owner: Taker | None = None) -> bool:
        """Take a job out of the queue, to run it or, with no owner, to end it. False if someone else was first."""
        with self._changed:
            if owner is not None and owner not in self._routed:
                raise Dismissed
            for jobs in (self._shared, *self._routed.values()):
                index = bisect.bisect_left(jobs, job)
                if index < len(jobs) and jobs[index] is job:
                    del jobs[index]
                    job.owner = owner
                    return True
            return False

    def start(self, job: Job, owner: Taker) -> None:
        """From now on a claimed job is lost with its replica. Until now it would have gone back to the queue."""
        with self._changed:
            if owner not in self._routed:
                raise Dismissed
            job.started = True

    def give_back(self, taker: Taker) -> None:
        """Offer the jobs that were left for a replica to all again."""
        with self._changed:
            if jobs := self._routed.get(taker):
                self._shared = sorted(self._shared + jobs)
                jobs.clear()
                self._changed.notify_all()

    def wait(self, taker: Taker) -> None:
        """Sleep until there may be a job for `taker`, or it is dismissed."""
        with self._changed:
            self._changed.wait_for(lambda: self._shared or taker not in self._routed or self._routed[taker])

    def end(self, job: Job, output: Output) -> None:
        """Send a job's final output, unless it has had one."""
        with self._changed:
            if self.open.pop(job.id, None) is None:
                return
            job.ended = True
            if not self.open:
                self._changed.notify_all()
        job.send(output)

    def enlist(self, taker: Taker) -> None:
        with self._changed:
            self._routed[taker] = []

    def dismiss(self, taker: Taker, error: RequestError) -> None:
        """A replica is gone: fail the jobs that it had started, and keep the others."""
        with self._changed:
            self.give_back(taker)
            self._routed.pop(taker, None)
            lost = []
            for job in (job for job in self.open.values() if job.owner is taker):
                if job.started or job.abort:
                    lost.append(job)
                else:
                    job.owner = None
                    bisect.insort(self._shared, job)
            self._changed.notify_all()
        for job in lost:
            self.end(job, Output(error=job.abort or error))

    def refuse(self, error: RequestError | None) -> None:
        """Answer new jobs with `error`, or take them again."""
        with self._changed:
            self._refusal = error

    def fail_waiting(self, error: RequestError) -> None:
        with self._changed:
            jobs, self._shared = self._shared, []
        for job in jobs:
            self.end(job, Output(error=error))

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.open, seconds)
