"""The one thread that answers Triton's requests. It also looks for cancellations, and passes the metrics on.

A response costs about half a millisecond of CPU between the stub, the server and a client, which on a CPU host is
taken from the model. So a request's first and last responses go at once, and those between share a budget of responses
a second: the more streams there are, the more tokens each response holds. No token waits longer than MAX_DELAY_SECONDS.
"""

import math
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import triton_python_backend_utils as pb
from loguru import logger

from halimede.config.host import cpu_count
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.form import Reply
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.service import Exchange, Service
from halimede.serving.triton.forms import Form, renamed
from halimede.serving.triton.metrics import Metrics
from halimede.serving.triton.tensors import Tensors

RESPONSES_PER_CORE = 60  # a second: about 3% of that core
GAP_SECONDS = 0.025  # added between a stream's responses, unless response_rate is set: too short for a reader to see
MAX_DELAY_SECONDS = 1.0
POLL_SECONDS = 0.2
STUCK_SECONDS = 2.0  # in one call to the server
POLLS_AT_ONCE = 32  # streams asked whether their client has left, in turn; each asks the server and waits

_FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_CODES = {
    ErrorKind.INVALID: "INVALID_ARG",
    ErrorKind.OVERLOADED: "UNAVAILABLE",
    ErrorKind.DEADLINE: "UNAVAILABLE",  # as for Triton's own time-outs
    ErrorKind.CANCELLED: "CANCELLED",
    ErrorKind.UNAVAILABLE: "UNAVAILABLE",
    ErrorKind.INTERNAL: "INTERNAL",
}


_Encoded = tuple[Reply, list[Tensors]] | None


@dataclass(eq=False, slots=True)
class _Stream:
    outlet: Any  # Triton's response sender; None once the request has ended
    form: Form
    opened_at: float
    exchange: Exchange | None = None
    sent_at: float | None = None
    encoding: "Future[_Encoded] | None" = None  # a large reply, on another thread


def send_error(outlet: Any, error: RequestError) -> None:
    failure = pb.TritonError(str(error), getattr(pb.TritonError, _CODES[error.kind]))
    outlet.send(pb.InferenceResponse([], error=failure), flags=_FINAL)


def internal_error(error: Exception) -> RequestError:
    logger.error("A request failed in the Triton backend: {}", type(error).__name__)  # its text may quote the prompt
    return RequestError(ErrorKind.INTERNAL, f"{type(error).__name__}: {error!s:.300}")


def _encode(stream: _Stream) -> _Encoded:
    assert stream.exchange is not None
    reply = stream.exchange.read()
    return None if reply is None else (reply, list(stream.form.responses(reply)))


class Sender:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self.deadline = math.inf  # past it, every open request fails
        self._service = service
        self._metrics = metrics
        self._rate = service.engine.config.response_rate or RESPONSES_PER_CORE * cpu_count()
        self._gap = 0 if service.engine.config.response_rate else GAP_SECONDS
        self._woken: deque[_Stream] = deque()
        self._signal = threading.Event()
        self._sleeps_until = math.inf
        self._closing = False
        self._open: dict[_Stream, None] = {}  # in the order of their next poll
        self._unread: set[_Stream] = set()
        self._flowing = 0  # open streams that have had a response
        self._seen_at = time.monotonic()
        self._encoders = ThreadPoolExecutor(4, thread_name_prefix="halimede-reply")
        self._thread = threading.Thread(target=self._run, name="halimede-sender", daemon=True)

    def __len__(self) -> int:
        return len(self._open)

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._seen_at < STUCK_SECONDS

    def start(self) -> None:
        self._thread.start()

    def open(self, outlet: Any, form: Form) -> None:
        stream = _Stream(outlet, form, time.monotonic())
        stream.exchange = self._service.open(form.call, partial(self._wake, stream))
        self._wake(stream)

    def close(self) -> None:
        """Send what is pending, and fail the requests that are still open."""
        self._closing = True
        self._signal.set()
        self._thread.join()

    def _wake(self, stream: _Stream) -> None:
        if stream.exchange is not None:
            self._woken.append(stream)
            if self._due(stream) < self._sleeps_until:
                self._signal.set()

    def _due(self, stream: _Stream) -> float:
        if stream.sent_at is None or stream.exchange is None or stream.exchange.urgent or stream.encoding:
            return 0
        return stream.sent_at + min(self._gap + self._flowing / self._rate, MAX_DELAY_SECONDS)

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
            if (stream := self._woken.popleft()).outlet is not None:
                self._open.setdefault(stream)
                self._unread.add(stream)
        for stream in sorted((stream for stream in self._unread if self._due(stream) <= now), key=self._due):
            self._unread.remove(stream)
            try:
                self._send(stream, now)
            except RequestError as error:
                self._fail(stream, renamed(error, stream.form))
            except Exception as error:
                self._fail(stream, internal_error(error))

    def _send(self, stream: _Stream, now: float) -> None:
        assert stream.exchange is not None
        self._seen_at = time.monotonic()
        if stream.encoding is None and stream.exchange.backlog > HEAVY_VALUES and not self._closing:
            stream.encoding = self._encoders.submit(_encode, stream)
            stream.encoding.add_done_callback(lambda _: self._wake(stream))
        if stream.encoding and not stream.encoding.done():
            return
        if (encoded := stream.encoding.result() if stream.encoding else _encode(stream)) is None:
            stream.encoding = None
            return self._wake(stream) if stream.exchange.unread else None
        reply, responses = encoded
        while responses:
            response = pb.InferenceResponse([pb.Tensor(name, values) for name, values in responses.pop(0).items()])
            stream.outlet.send(response, flags=_FINAL if reply["final"] and not responses else 0)
            self._metrics.count("responses", 1)
            if stream.encoding and responses and not self._closing:  # other streams go between a large reply's parts
                return self._wake(stream)
        if stream.encoding:
            stream.encoding = None
            if stream.exchange.unread:  # its waking came while it was being encoded
                self._wake(stream)
        if reply["final"]:
            self._metrics.finished(stream.form.call, stream.exchange, reply, stream.opened_at)
            self._forget(stream)
        else:
            self._flowing += stream.sent_at is None
            stream.sent_at = now  # the same for all of one pass, so that they fall due together again

    def _poll(self) -> None:
        budget = POLLS_AT_ONCE
        deadline = time.monotonic() + POLL_SECONDS
        for stream in list(self._open):
            if stream.outlet.is_cancelled():  # free of charge, because clients tend to leave together
                self._fail(stream, RequestError(ErrorKind.CANCELLED, "the request was cancelled"))
            else:
                self._open[stream] = self._open.pop(stream)
                budget -= 1
            if not budget or time.monotonic() > deadline:
                return

    def _fail(self, stream: _Stream, error: RequestError) -> None:
        assert stream.exchange is not None
        stream.exchange.cancel()
        self._metrics.failed(error)
        try:
            send_error(stream.outlet, error)
        except Exception as problem:  # the final flag has gone out already, with a response that Triton refused
            logger.error("A request's error could not be sent: {}", problem)
        self._forget(stream)

    def _forget(self, stream: _Stream) -> None:
        stream.outlet = None  # Triton unloads a model only once every response sender is gone
        self._flowing -= stream.sent_at is not None
        self._unread.discard(stream)
        del self._open[stream]
