"""The load generator: clients that send jobs to a target and note when each response comes.

A client is a thread that sleeps in its own read. On a response it only appends two numbers, because the generator
often shares its cores with the server.
"""

import itertools
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from halimede.protocol.errors import RequestError

_EPOCH = time.time() - time.perf_counter()


def now() -> float:
    """Epoch time that never jumps."""
    return _EPOCH + time.perf_counter()


@dataclass(frozen=True, slots=True)
class Job:
    prompt: Sequence[int] | str  # text only for an OpenAI target
    sampling: Mapping[str, Any]  # SamplingParams' names
    characters: int = 0


@dataclass(slots=True)
class Trace:
    """What one request saw. Times are in seconds."""

    client_id: int | str = 0
    characters: int = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None where the target does not say
    sent: float = field(default_factory=now)
    times: list[float] = field(default_factory=list)  # of each response
    counts: list[int] = field(default_factory=list)  # the tokens in each response, which may be none
    error: str | None = None

    def add(self, tokens: int) -> None:
        self.times.append(now())
        self.counts.append(tokens)

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    def metrics(self) -> dict[str, float | None]:
        """The measures of a request, with None for any that it had too few tokens to show."""
        arrivals = [(at, count) for at, count in zip(self.times, self.counts, strict=True) if count]
        gaps = [(at - before) / count for (before, _), (at, count) in itertools.pairwise(arrivals)]
        duration = self.times[-1] - self.sent if self.times else None
        return {
            "FirstTokenTime": arrivals[0][0] - self.sent if arrivals else None,
            "DecodeTime": (arrivals[-1][0] - arrivals[0][0]) / (self.tokens - 1) if self.tokens > 1 else None,
            "MaxDecodeTime": max(gaps, default=0.0) if self.tokens > 1 else None,
            "GenerateTime": duration,
            "InputCharacters": self.characters,
            "InputTokens": self.prompt_tokens,
            "GeneratedTokens": self.tokens,
            "GenerateTokenSpeed": self.tokens / duration if duration else None,
        }

    def format(self) -> dict[str, Any]:
        """The request's record in a trace file."""
        return {name: value or 0 for name, value in self.metrics().items()} | {
            "NotEmpty": self.error is None and self.tokens > 0,
            "CostTimestampList": [self.sent, *self.times],
            "ClientID": self.client_id,
            "Error": self.error,
        }


class Target(Protocol):
    """Something that generates. Many threads use it at once."""

    def send(self, job: Job, trace: Trace, timeout: float) -> None:
        """Run a job to its end, adding each response to the trace, or raise RequestError."""

    def cache_counts(self) -> tuple[int, int] | None:
        """The server's totals of (cached, all) prompt tokens, where its responses do not carry them."""

    def close(self) -> None: ...


@dataclass(slots=True)
class Run:
    traces: list[Trace]  # of the requests that ended, in the order of the jobs
    total: int
    concurrency: int
    started: float
    elapsed: float
    cached_share: float | None

    @property
    def returned(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.error is None]

    @property
    def token_rate(self) -> float:
        """Output tokens of successful requests per second of wall time."""
        return sum(trace.tokens for trace in self.returned) / self.elapsed

    def values(self, metric: str) -> list[float]:
        return [value for trace in self.returned if (value := trace.metrics()[metric]) is not None]


def run_job(target: Target, job: Job, client_id: int | str, timeout: float) -> Trace:
    trace = Trace(client_id, job.characters, 0 if isinstance(job.prompt, str) else len(job.prompt))
    try:
        target.send(job, trace, timeout)
    except RequestError as error:
        trace.error = str(error)
    except Exception as error:  # a client that died here would drop its request from the report
        trace.error = f"{type(error).__name__}: {error}"
    return trace


def run_load(
    target: Target,
    jobs: Sequence[Job],
    concurrency: int,
    *,
    rate: float | None = None,
    timeout: float = 600.0,
    on_end: Callable[[Trace], object] = lambda trace: None,
) -> Run:
    """Run the jobs on `concurrency` clients, as Poisson arrivals of `rate` a second if that is given.

    After Ctrl-C the run holds fewer traces than jobs: those that had ended.
    """
    arrivals = itertools.accumulate((random.expovariate(rate) if rate else 0.0 for _ in jobs), initial=0.0)
    queue = iter(list(enumerate(zip(arrivals, jobs, strict=False))))
    ended: dict[int, Trace] = {}
    go, stop, lock = threading.Event(), threading.Event(), threading.Lock()

    def client(client_id: int) -> None:
        go.wait()
        for index, (arrival, job) in queue:
            if stop.wait(max(0.0, started + arrival - now())):
                return
            trace = run_job(target, job, client_id, timeout)
            with lock:
                ended[index] = trace
                on_end(trace)

    clients = [threading.Thread(target=client, args=[i], daemon=True) for i in range(min(concurrency, len(jobs)))]
    for thread in clients:
        thread.start()
    before = target.cache_counts()
    started = now()
    try:
        go.set()
        for thread in clients:
            thread.join()
    except KeyboardInterrupt:
        stop.set()
    elapsed = now() - started
    with lock:
        traces = [ended[index] for index in sorted(ended)]
    return Run(traces, len(jobs), len(clients), started, elapsed, _cached_share(traces, before, target.cache_counts()))


def _cached_share(traces: list[Trace], before: tuple[int, int] | None, after: tuple[int, int] | None) -> float | None:
    if before and after:
        cached, total = after[0] - before[0], after[1] - before[1]
    else:
        told = [trace for trace in traces if trace.error is None and trace.cached_tokens is not None]
        cached, total = sum(trace.cached_tokens or 0 for trace in told), sum(trace.prompt_tokens for trace in told)
    return cached / total if total > 0 else None
