"""The load generator: clients that send requests to an endpoint and note when each response comes.

A client is a thread that sleeps in its own read. On a response it only appends two numbers, because the generator
often shares its cores with the server.
"""

import itertools
import random
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from halimede.measure.endpoints.base import Endpoint
from halimede.measure.trace import LoadRequest, Trace, now
from halimede.protocol.errors import ErrorKind, RequestError

T = TypeVar("T")
R = TypeVar("R")


@dataclass(slots=True)
class Run:
    traces: list[Trace]  # of the requests that ended, in the order of the requests
    total: int
    concurrency: int
    started: float
    elapsed: float
    cached_share: float | None
    accepted_share: float | None = None  # of the draft tokens that the server checked

    @property
    def returned(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.error is None]

    @property
    def token_rate(self) -> float:
        """Output tokens of successful requests per second of wall time."""
        return sum(trace.tokens for trace in self.returned) / self.elapsed

    def values(self, metric: str) -> list[float]:
        return [value for trace in self.returned if (value := trace.metrics()[metric]) is not None]


def run_request(endpoint: Endpoint, request: LoadRequest, client_id: int | str, timeout: float) -> Trace:
    trace = Trace(client_id, request.characters, 0 if isinstance(request.prompt, str) else len(request.prompt))
    try:
        endpoint.send(request, trace, timeout)
    except RequestError as error:
        trace.error = str(error)
    except Exception as error:  # a client that died here would drop its request from the report
        trace.error = f"{type(error).__name__}: {error}"
    return trace


def run_load(
    endpoint: Endpoint,
    requests: Sequence[LoadRequest],
    concurrency: int,
    *,
    rate: float | None = None,
    timeout: float = 600.0,
    on_end: Callable[[Trace], object] = lambda trace: None,
) -> Run:
    """Run the requests on `concurrency` clients, as Poisson arrivals of `rate` a second if that is given.

    After Ctrl-C the run holds fewer traces than requests: those that had ended.
    """
    arrivals = itertools.accumulate((random.expovariate(rate) if rate else 0.0 for _ in requests), initial=0.0)
    queue = iter(list(enumerate(zip(arrivals, requests, strict=False))))
    ended: dict[int, Trace] = {}
    go, stop, lock = threading.Event(), threading.Event(), threading.Lock()

    def client(client_id: int) -> None:
        go.wait()
        for index, (arrival, request) in queue:
            if stop.wait(max(0.0, started + arrival - now())):
                return
            trace = run_request(endpoint, request, client_id, timeout)
            with lock:
                ended[index] = trace
                on_end(trace)

    clients = [threading.Thread(target=client, args=[i], daemon=True) for i in range(min(concurrency, len(requests)))]
    for thread in clients:
        thread.start()
    before = endpoint.counters()
    started = now()
    try:
        go.set()
        for thread in clients:
            while thread.is_alive():
                thread.join(0.2)  # a signal that comes just before a wait does not end it
    except KeyboardInterrupt:
        stop.set()
    elapsed = now() - started
    with lock:
        traces = [ended[index] for index in sorted(ended)]
    after = endpoint.counters()
    grown = {name: after[name] - before[name] for name in after} if before and after else {}
    accepted = grown["accepted_tokens"] / grown["drafted_tokens"] if grown.get("drafted_tokens") else None
    return Run(traces, len(requests), len(clients), started, elapsed, _cached_share(traces, grown), accepted)


def _cached_share(traces: list[Trace], grown: dict[str, int]) -> float | None:
    if grown:
        cached, total = grown["cached_tokens"], grown["prompt_tokens"]
    else:
        told = [trace for trace in traces if trace.error is None and trace.cached_tokens is not None]
        cached, total = sum(trace.cached_tokens or 0 for trace in told), sum(trace.prompt_tokens for trace in told)
    return cached / total if total > 0 else None


def ask_all(
    ask: Callable[[T], R], items: Sequence[T], concurrency: int
) -> Generator[tuple[int, R | RequestError], None, None]:
    """Each item's index with its result or its error, as they end. Leaving early starts no more."""

    def attempt(index: int) -> tuple[int, R | RequestError]:
        try:
            return index, ask(items[index])
        except RequestError as error:
            return index, error
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            return index, RequestError(ErrorKind.INTERNAL, f"the reply has an unexpected form: {error!r:.200}")

    with closing(ThreadPool(max(1, min(concurrency, len(items))))) as pool:  # its threads do not delay an exit
        try:
            yield from pool.imap_unordered(attempt, range(len(items)))
        finally:
            pool.terminate()
