"""The one queue that all replicas draw on, and the register of open sequences. Every method is thread-safe."""

import bisect
import threading
from typing import Protocol

from halimede.engine.sequence import Sequence
from halimede.engine.shares import Shares, remove_sorted
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.request import EngineOutput


class Consumer(Protocol):
    """A replica's scheduler, as the queue sees it."""

    parked: set[Sequence]
    woken: bool

    def bid(self, seq: Sequence, ahead: int) -> tuple[bool, int]:
        """How badly it is placed to run `seq` after `ahead` others. The lowest bid gets the sequence."""


class Dismissed(Exception):
    """A scheduler asked for work after its replica had been given up."""


class RequestQueue:
    def __init__(self, capacity: int) -> None:
        self.open: dict[int, Sequence] = {}
        self._capacity = capacity
        self._changed = threading.Condition()
        self.shares = Shares()
        self._routed: dict[Consumer, list[Sequence]] = {}  # per serving replica: sequences left for its next step
        self._refusal: RequestError | None = None
        self.paused: RequestError | None = None  # new sequences get it, though the engine is well

    def __len__(self) -> int:
        with self._changed:
            return self.shares.waiting + sum(len(seqs) + len(own.parked) for own, seqs in self._routed.items())

    @property
    def served(self) -> bool:
        return bool(self._routed) and self._refusal is None

    def put(self, seq: Sequence, continues: bool = False) -> None:
        """One that `continues` a request that was let in is refused only by an engine that cannot serve."""
        with self._changed:
            if refusal := self._refusal or (None if continues else self.paused):
                raise RequestError(refusal.kind, refusal.message)
            if not continues and len(self) >= self._capacity and not self.shares.has_room(seq, self._capacity):
                raise RequestError(ErrorKind.OVERLOADED, f"{self._capacity} requests are already waiting")
            self.open[seq.id] = seq
            self.shares.join(seq)
            self.shares.add(seq)
            self._changed.notify_all()

    def first(self, consumer: Consumer) -> Sequence | None:
        """The most urgent sequence that is for `consumer`. Those ahead that suit another replica go there."""
        if not self.shares.waiting and not self._routed.get(consumer):  # the usual case, and it needs no lock
            return None
        with self._changed:
            if consumer not in self._routed:
                return None
            while len(self._routed) > 1 and (seq := self.shares.first()):
                bids = {other: other.bid(seq, len(ahead)) for other, ahead in self._routed.items()}
                best = min(bids, key=bids.__getitem__)
                if bids[best] == bids[consumer] or bids[best][0]:
                    break
                self.shares.remove(seq)
                bisect.insort(self._routed[best], seq)
                self._changed.notify_all()
            return self.shares.first(*self._routed[consumer][:1])

    def claim(self, seq: Sequence, owner: Consumer | None = None) -> bool:
        """Take a sequence out of the queue, to run it or, with no owner, to end it. False if someone else was first."""
        with self._changed:
            if owner is not None and owner not in self._routed:
                raise Dismissed
            found = self.shares.remove(seq) or any(remove_sorted(seqs, seq) for seqs in self._routed.values())
            if found:
                seq.owner = owner
            return found

    def start(self, seq: Sequence, owner: Consumer) -> None:
        """From now on a claimed sequence is lost with its replica. Until now it would have gone back to the queue."""
        with self._changed:
            if owner not in self._routed:
                raise Dismissed
            seq.started = True

    def give_back(self, consumer: Consumer) -> None:
        """Offer the sequences that were left for a replica to all again."""
        with self._changed:
            if seqs := self._routed.get(consumer):
                for seq in seqs:
                    self.shares.add(seq)
                seqs.clear()
                self._changed.notify_all()

    def wait(self, consumer: Consumer) -> None:
        """Sleep until there may be a sequence for `consumer`, or it is woken or dismissed."""
        with self._changed:
            self._changed.wait_for(lambda: self.shares.waiting or consumer.woken or self._routed.get(consumer, True))

    def doze(self, consumer: Consumer, seconds: float) -> None:
        """For a consumer whose sequences cannot go on yet: sleep until anything changes."""
        with self._changed:
            if not consumer.woken:
                self._changed.wait(seconds)

    def wake(self, consumer: Consumer) -> None:
        with self._changed:
            consumer.woken = True
            self._changed.notify_all()

    def end(self, seq: Sequence, output: EngineOutput) -> None:
        """Send a sequence's final output, unless it has had one."""
        with self._changed:
            if self.open.pop(seq.id, None) is None:
                return
            seq.ended = True
            self.shares.leave(seq)
            if not self.open:
                self._changed.notify_all()
        seq.send(output)

    def enlist(self, consumer: Consumer) -> None:
        with self._changed:
            self._routed[consumer] = []

    def hand_over(self, old: Consumer, new: Consumer) -> None:
        """To a replica's next scheduler."""
        with self._changed:
            if old not in self._routed:
                raise Dismissed
            self._routed[new] = self._routed.pop(old)
            for seq in self.open.values():
                if seq.owner is old:
                    seq.owner = new

    def abort_all(self, error: RequestError) -> None:
        """Those that a scheduler has claimed end with its next turn."""
        for seq in list(self.open.values()):
            seq.abort = seq.abort or error
            if self.claim(seq):
                self.end(seq, EngineOutput(error=seq.abort))

    def dismiss(self, consumer: Consumer, error: RequestError) -> None:
        """A replica is gone: fail the sequences that it had started, and keep the others."""
        with self._changed:
            self.give_back(consumer)
            self._routed.pop(consumer, None)
            lost = []
            for seq in (seq for seq in self.open.values() if seq.owner is consumer):
                if seq.started or seq.abort:
                    lost.append(seq)
                else:
                    seq.owner = None
                    self.shares.add(seq)
            self._changed.notify_all()
        for seq in lost:
            self.end(seq, EngineOutput(error=seq.abort or error))

    def refuse(self, error: RequestError | None) -> None:
        """Answer new sequences with `error`, or take them again."""
        with self._changed:
            self._refusal = error

    def fail_waiting(self, error: RequestError) -> None:
        with self._changed:
            seqs = self.shares.take_all()
        for seq in seqs:
            self.end(seq, EngineOutput(error=error))

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.open, min(seconds, threading.TIMEOUT_MAX))
