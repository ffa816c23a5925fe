"""The one thread that answers Triton's requests. It also looks for cancellations, and passes the metrics on."""

import json
import math
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from loguru import logger

from halimede.llm.service import Service
from halimede.llm.stream import RequestStream
from halimede.protocol import groups
from halimede.protocol.errors import ErrorKind, RequestError, cancelled
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.protocol.schema import Response
from halimede.serving.dialects.triton import TritonDialect
from halimede.serving.dialects.triton.native import NativeDialect, as_tensors
from halimede.serving.triton.metrics import TritonMetrics
from halimede.serving.triton.pacing import Flow, Pacing
from halimede.serving.triton.replies import internal_error, send_error, send_tensors
from halimede.serving.triton.tensors import Tensors

SHARED_VALUES = 256  # a larger response goes on its own stream, even in a group
POLL_SECONDS = 0.2
STUCK_SECONDS = 2.0  # in one call to the server
POLLS_AT_ONCE = 32  # streams asked whether their client has left, in turn; each asks the server and waits

_Encoded = tuple[Response, list[Tensors]] | None


@dataclass(eq=False, slots=True)
class _Open:
    sender: Any  # Triton's response sender; None once the request has ended
    dialect: TritonDialect
    request_id: str | None  # the caller's, if it is to be logged
    source: RequestStream | None = None
    flow: Flow | None = None  # from its first response on
    encoding: "Future[_Encoded] | None" = None  # a large reply, on another thread


def _log(stream: _Open, outcome: str) -> None:
    if stream.request_id is not None and stream.source:
        times, phases = stream.source.metrics, stream.source.progress()
        words = [f"prompt_tokens={times.num_prompt_tokens} cached_tokens={times.num_cached_tokens}"]
        words += [f"output_tokens={times.num_generation_tokens} preemptions={phases['preemptions']}"]
        words += [f"queue={phases['queue']:.3f}s prompt={phases['prompt']:.3f}s decode={phases['decode']:.3f}s"]
        words += [f"first_token={times.first_token_latency:.3f}s"]
        logger.info("Request {} ended with {}: {}", json.dumps(stream.request_id), outcome, " ".join(words))


def _encode(stream: _Open) -> _Encoded:
    assert stream.source is not None
    reply = stream.source.read()
    return None if reply is None else (reply, list(stream.dialect.write(reply)))


class Responder:
    def __init__(self, service: Service, metrics: TritonMetrics) -> None:
        self.deadline = math.inf  # past it, every open request fails
        self._service = service
        self._metrics = metrics
        self._pacing = Pacing(service.engine.config.response_rate)
        self._carriers: dict[Flow, _Open] = {}  # of each group that has entries: a stream that is sure to be open
        self._woken: deque[_Open] = deque()
        self._signal = threading.Event()
        self._sleeps_until = math.inf
        self._closing = False
        self._open: dict[_Open, None] = {}  # in the order of their next poll
        self._unread: set[_Open] = set()
        self._seen_at = time.monotonic()
        self._encoders = ThreadPoolExecutor(4, thread_name_prefix="halimede-reply")
        self._thread = threading.Thread(target=self._run, name="halimede-sender", daemon=True)

    def __len__(self) -> int:
        """The open requests, or more while some are about to be looked at."""
        return len(self._woken) + len(self._open)

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._seen_at < STUCK_SECONDS

    def start(self) -> None:
        self._thread.start()

    def open(self, sender: Any, dialect: TritonDialect, logged_id: str | None = None, triton_id: str = "") -> None:
        stream = _Open(sender, dialect, logged_id)
        stream.source = self._service.open(dialect.request, partial(self._wake, stream), triton_id)
        self._wake(stream)

    def close(self) -> None:
        """Send what is pending, and fail the requests that are still open."""
        self._closing = True
        self._signal.set()
        self._thread.join()

    def _wake(self, stream: _Open) -> None:
        if stream.source is not None:
            self._woken.append(stream)
            if self._due(stream) < self._sleeps_until:
                self._signal.set()

    def _due(self, stream: _Open) -> float:
        if stream.flow is None or stream.source is None or stream.source.urgent or stream.encoding:
            return 0
        return self._pacing.due(stream.flow)

    def _run(self) -> None:
        poll_at = publish_at = 0.0
        while not self._closing:
            self._sleeps_until = math.inf
            self._signal.clear()
            now = self._seen_at = time.monotonic()
            self._send_due(now)
            if self.deadline <= now:
                self._fail_all()
            if not self._open:
                poll_at = math.inf
            elif poll_at <= now:
                self._poll()
                poll_at = now + POLL_SECONDS
            else:
                poll_at = min(poll_at, now + POLL_SECONDS)
            if publish_at <= now:
                self._metrics.publish()
                publish_at = now + 1
            self._sleeps_until = min(poll_at, publish_at, *map(self._due, self._unread))
            if not self._closing:
                self._signal.wait(self._sleeps_until - time.monotonic())
        self._encoders.shutdown()
        self._send_due(math.inf)
        self._fail_all()

    def _fail_all(self) -> None:
        for stream in list(self._open):
            self._fail(stream, RequestError(ErrorKind.UNAVAILABLE, "the model is shutting down"))

    def _send_due(self, now: float) -> None:
        while self._woken:
            if (stream := self._woken.popleft()).sender is not None:
                self._open.setdefault(stream)
                self._unread.add(stream)
        for stream in sorted((stream for stream in self._unread if self._due(stream) <= now), key=self._due):
            self._unread.remove(stream)
            try:
                self._send(stream, now)
            except RequestError as error:
                self._fail(stream, error.renamed(stream.dialect.names))
            except Exception as error:
                self._fail(stream, internal_error(error))
        while self._carriers:
            flow, carrier = self._carriers.popitem()
            entries, flow.entries, flow.sent_at = flow.entries, [], now
            try:
                self._respond(carrier, as_tensors(groups.shared(entries)))
            except Exception as error:  # the client notices the gap in the others' numbers
                self._fail(carrier, internal_error(error))

    def _respond(self, stream: _Open, tensors: Tensors, final: bool = False) -> None:
        send_tensors(stream.sender, tensors, final)
        self._metrics.count("responses", 1)

    def _send(self, stream: _Open, now: float) -> None:
        assert stream.source is not None
        self._seen_at = time.monotonic()
        backlog, flow = stream.source.backlog, stream.flow
        if flow and flow.group and backlog <= SHARED_VALUES and not stream.encoding:
            return self._share(stream, flow, stream.source.read())
        if stream.encoding is None and backlog > HEAVY_VALUES and not self._closing:
            stream.encoding = self._encoders.submit(_encode, stream)
            stream.encoding.add_done_callback(lambda _: self._wake(stream))
        if stream.encoding and not stream.encoding.done():
            return
        if (encoded := stream.encoding.result() if stream.encoding else _encode(stream)) is None:
            stream.encoding = None
            return self._wake(stream) if stream.source.unread else None
        reply, responses = encoded
        while responses:
            self._respond(stream, responses.pop(0), reply["final"] and not responses)
            if stream.encoding and responses and not self._closing:  # other streams go between a large reply's parts
                return self._wake(stream)
        if stream.encoding:
            stream.encoding = None
            if stream.source.unread:  # its waking came while it was being encoded
                self._wake(stream)
        if reply["final"]:
            self._finish(stream)
        elif flow is None:
            stream.flow = self._pacing.join(
                stream.dialect.group if isinstance(stream.dialect, NativeDialect) else None, now
            )
        else:
            flow.sent_at = now  # the same for all of one pass, so that they fall due together again

    def _share(self, stream: _Open, flow: Flow, reply: Response | None) -> None:
        assert isinstance(stream.dialect, NativeDialect)
        if reply and reply["final"]:
            parts = list(stream.dialect.write(reply))
            for tensors in parts:
                self._respond(stream, tensors, tensors is parts[-1])
            self._finish(stream)
        elif reply:
            flow.entries.append(stream.dialect.entry(reply))
            self._carriers[flow] = stream

    def _finish(self, stream: _Open) -> None:
        assert stream.source is not None
        self._metrics.finished(stream.source.metrics)
        _log(stream, "success")
        self._forget(stream)

    def _poll(self) -> None:
        budget = POLLS_AT_ONCE
        deadline = time.monotonic() + POLL_SECONDS
        for stream in list(self._open):
            if stream.sender.is_cancelled():  # free of charge, because clients tend to leave together
                self._fail(stream, cancelled())
            else:
                self._open[stream] = self._open.pop(stream)
                budget -= 1
            if not budget or time.monotonic() > deadline:
                return

    def _fail(self, stream: _Open, error: RequestError) -> None:
        assert stream.source is not None
        stream.source.cancel()
        self._metrics.failed(error)
        _log(stream, error.kind.value)
        try:
            if isinstance(stream.dialect, NativeDialect) and stream.dialect.shared:
                self._respond(stream, stream.dialect.before_error())
            send_error(stream.sender, error)
        except Exception as problem:  # the final flag has gone out already, with a response that Triton refused
            logger.error("A request's error could not be sent: {}", problem)
        self._forget(stream)

    def _forget(self, stream: _Open) -> None:
        stream.sender = None  # Triton unloads a model only once every response sender is gone
        if stream.flow:
            self._pacing.leave(stream.flow)
        self._unread.discard(stream)
        del self._open[stream]
