"""Drives and watches the ranks of one replica, as one Executor. This process holds none of the model."""

import contextlib
import itertools
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import Layout
from halimede.engine.fuse import Fuse
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import AnyJob, Job, JobDone, Result
from halimede.protocol.media import StepImage
from halimede.protocol.step import DraftTokens, Masks, StepPlan, StepResult
from halimede.workers import messages
from halimede.workers.connection import Connection, pack
from halimede.workers.process import RankProcesses
from halimede.workers.rendezvous import Rendezvous

LOAD_SILENCE = 30.0  # seconds; importing libraries can hold a loading rank's heartbeat back


class RankGroup:
    """A lost rank blows the fuse, and a blown fuse ends every rank: collectives cannot go on without one."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        layout: Layout,
        rendezvous: Rendezvous | None,
        promised: Callable[[], int],
        replica: int,
        fuse: Fuse,
    ) -> None:
        self._config, self._layout, self._replica, self._fuse = config, layout, replica, fuse
        self._processes = RankProcesses(config, checkpoint, layout)
        self._links: dict[int, Connection] = {}
        self._loading: queue.SimpleQueue[tuple[int, messages.Message] | None] = queue.SimpleQueue()  # while it loads
        self._results: queue.SimpleQueue[StepResult | None] = queue.SimpleQueue()
        self._proposed: queue.SimpleQueue[DraftTokens | None] = queue.SimpleQueue()
        self._turns = itertools.cycle(range(config.tensor_parallel_size))
        self._encoding: dict[bytes, tuple[list[int], Callable[[str | None], None]]] = {}  # with the ranks still at it
        self._job_numbers = itertools.count()
        self._jobs: dict[
            int, tuple[dict[int, messages.JobEnded], JobDone[Any]]
        ] = {}  # with the answers so far, by rank
        self._patience = max(config.rank_timeout, LOAD_SILENCE)
        self._watcher = threading.Thread(target=self._watch, name=f"halimede-ranks-{replica}", daemon=True)
        try:
            self._connect(rendezvous, promised())
            self._load()
        except BaseException:
            self.close()
            raise
        self._patience = config.rank_timeout

    def submit(self, plan: StepPlan, masks: Masks | None = None) -> None:
        self._send(self._links, messages.RunStep(plan))
        if masks and plan.masked:
            sampler = len(self._links) - self._config.tensor_parallel_size
            self._send([sampler], messages.StepMasks(masks()))

    def collect(self) -> StepResult:
        if (result := self._results.get()) is None:
            raise RuntimeError(self._fuse.reason)
        return result

    def propose(self, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        self._send(self._links, messages.Propose(plan, masks))
        if (proposed := self._proposed.get()) is None:
            raise RuntimeError(self._fuse.reason)
        return proposed

    def encode(self, key: bytes, image: StepImage, done: Callable[[str | None], None]) -> None:
        """The ranks of a stage take turns, since the sum over them gives every rank the features."""
        ranks = self._encoders[next(self._turns) :: self._config.tensor_parallel_size]
        self._encoding[key] = list(ranks), done
        self._send(ranks, messages.Encode(key, image))

    def forget(self, keys: list[bytes]) -> None:
        self._send(self._encoders, messages.Forget(keys))

    def begin(self, job: Job[Result], done: JobDone[Result]) -> None:
        self._jobs[number := next(self._job_numbers)] = {}, done
        self._send(self._links, messages.BeginJob(number, cast(AnyJob, job)))
        if self._fuse.reason:
            self._fail_jobs()

    def close(self) -> None:
        self._end()
        if self._watcher.ident:
            self._watcher.join()
        self._processes.close()
        for link in self._links.values():
            link.close()

    def _send(self, ranks: Iterable[int], message: messages.Message) -> None:
        data = pack(message)
        for rank in ranks:
            with contextlib.suppress(OSError):  # the watcher sees it too, and blows the fuse
                self._links[rank].send_packed(data)

    def _encoded(self, rank: int, key: bytes, error: str | None) -> None:
        if key in self._encoding:
            ranks, done = self._encoding[key]
            ranks.remove(rank)
            if error or not ranks:
                del self._encoding[key]
                done(error)

    def _job_ended(self, rank: int, answer: messages.JobEnded) -> None:
        answers, done = self._jobs.get(answer.number, ({}, None))
        answers[rank] = answer
        if done and len(answers) == len(self._links) and self._jobs.pop(answer.number, None):
            errors = [answers[rank].error for rank in self._links if answers[rank].error]
            done(errors[0] if errors else None, [result for rank in self._links for result in answers[rank].results])

    def _fail_jobs(self) -> None:
        with contextlib.suppress(KeyError):  # other threads take jobs too
            while True:
                _, (_, done) = self._jobs.popitem()
                done(self._fuse.reason or "the ranks have ended", [])

    def _end(self) -> None:
        self._loading.put(None)
        self._results.put(None)
        self._proposed.put(None)
        self._processes.kill()
        for link in self._links.values():
            link.cut()
        self._fail_jobs()

    def _connect(self, rendezvous: Rendezvous | None, promised: int) -> None:
        nodes = self._layout.nodes[self._replica]
        with contextlib.ExitStack() as far_ends:
            ends = {}
            for rank in self._layout.ranks(self._replica, 0):
                near, ends[rank] = socket.socketpair()
                far_ends.enter_context(ends[rank])
                self._links[rank] = Connection(near, messages.FromRank)
            self._processes.start(self._replica, ends, promised)
        remote = rendezvous.take(self._replica, self._fuse) if rendezvous and any(nodes) else {}
        self._links = dict(sorted((self._links | remote).items()))
        self._fuse.on_blow(self._end)
        self._watcher.start()
        for rank, link in self._links.items():
            # Each is told the address at which its peers reach it. On another node, that is its link's own.
            address = "127.0.0.1" if len(set(nodes)) == 1 else None
            if rank not in remote and remote:
                address = next(iter(remote.values())).socket.getsockname()[0]
            with contextlib.suppress(OSError):
                link.send(messages.Start(address))

    def _load(self) -> None:
        ready: dict[int, messages.Ready] = {}
        while len(ready) < len(self._links):
            if (received := self._loading.get()) is None:
                raise LoadError(self._fuse.reason)
            rank, message = received
            if isinstance(message, messages.Ready):
                ready[rank] = message
            else:
                self._send(list(self._links)[1:], message)
        self._encoders = [rank for rank in self._links if ready[rank].capabilities.image_tokens]
        parts = [ready[rank].footprint for rank in self._links]
        self.footprint = replace(
            parts[0],
            device=", ".join(dict.fromkeys(part.device for part in parts)),
            weight_bytes=sum(part.weight_bytes for part in parts),
            lazy_block_bytes=sum(parts[rank].lazy_block_bytes for rank in self._layout.ranks(self._replica, 0)),
        )
        stages, can = self._config.pipeline_parallel_size, ready[0].capabilities
        self.capabilities = replace(can, stages=stages, depth=2 * stages) if stages > 1 else can

    def _watch(self) -> None:
        tick = min(self._config.rank_timeout / 5, 60)
        silence, then = dict.fromkeys(self._links, 0.0), time.monotonic()
        with selectors.DefaultSelector() as selector:
            for rank, link in self._links.items():
                selector.register(link.socket, selectors.EVENT_READ, rank)
            while not self._fuse.reason:
                heard = [key.data for key, _ in selector.select(tick)]
                now = time.monotonic()
                passed, then = min(now - then, tick), now  # time that this process was suspended is nobody's silence
                for rank in silence:
                    silence[rank] = 0.0 if rank in heard else silence[rank] + passed
                    problem = self._read(rank) if rank in heard else None
                    if silence[rank] > self._patience:
                        problem = f"has been silent for {self._patience:g} s"
                    if problem:
                        self._fuse.blow(f"{self._name(rank)} {problem}")
                        return

    def _read(self, rank: int) -> str | None:
        """Pass on what a rank sent, or say what became of it."""
        try:
            for message in self._links[rank].receive_ready():
                match message:
                    case messages.Stepped(result):
                        self._results.put(result)
                    case messages.Proposed(tokens):
                        self._proposed.put(tokens)
                    case messages.Encoded(key, problem):
                        self._encoded(rank, key, problem)
                    case messages.JobEnded():
                        self._job_ended(rank, message)
                    case messages.StoreAddress() | messages.Ready():
                        self._loading.put((rank, message))
                    case messages.RankFailed(reason):
                        return f"failed: {reason}"
        except OSError as error:
            return self._processes.fate(rank, 1) or f"was lost: {error}"
        return None

    def _name(self, rank: int) -> str:
        replica = f" of replica {self._replica}" if self._config.data_parallel_size > 1 else ""
        node = f" on node {self._layout.nodes[self._replica][rank]}" if self._layout.nnodes > 1 else ""
        return f"rank {rank}{replica}{node}"
