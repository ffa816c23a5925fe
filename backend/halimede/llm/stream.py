"""One open request: the engine's threads put outputs in, and a front end reads responses out."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from weakref import ref

from halimede.engine.engine import Engine
from halimede.llm.beams import BeamSearch
from halimede.llm.metrics import RequestMetrics, Totals
from halimede.llm.request_log import RequestLog
from halimede.processing.output_processor import OutputProcessor
from halimede.processing.pooling import PoolingOutputs
from halimede.protocol import schema
from halimede.protocol.errors import Aborted, ErrorKind, RequestError, cancelled, numbered, timed_out
from halimede.protocol.request import EngineOutput, EngineRequest, FinishReason, Outbox

_PENDING = attrgetter("pending")


class RequestStream:
    """It has no thread: the engine only queues outputs, and whoever reads does the text work.

    `wake` means "call `read`". It may be called on any thread, and must not block. A reader that is behind gets all
    that is pending in one response. One thread at a time may read; any may cancel.
    """

    def __init__(self, engine: Engine, wake: Callable[[], None], totals: Totals, timeout: float | None = None) -> None:
        self.started = False  # it has been answered, or handed to the engine
        self.unread = False  # `wake` has been called since the last read
        self.urgent = False  # an end or an error is pending, so a reader that paces itself should not wait
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self.metrics, self._totals = RequestMetrics(), totals
        self.error: RequestError | None = None
        self.log: RequestLog | None = None
        self._engine, self._wake, self._ticket = engine, wake, engine.ticket()
        self._cancels: list[Callable[[RequestError | None], None]] = []  # for each choice
        self._outboxes: list[Outbox] = []
        self._muted: list[Outbox] = []  # they have woken the reader, and need not again until it has read
        self._values, self._token_values = 0, 1  # that the next response holds so far, and that a token adds
        self._outputs: OutputProcessor | PoolingOutputs | None = None
        self._answer: schema.Response | None = None
        self._ended = False
        self.progress_seconds: float | None = None  # see QueuedRequest
        self._begun = self._progress_due = self._error_announced = False
        self._uncounted = threading.Lock()

    @property
    def open(self) -> bool:
        return not self._ended and self.error is None

    @property
    def backlog(self) -> int:
        """About how many values the next response will hold."""
        return self._values + self._token_values * sum(map(len, map(_PENDING, self._outboxes)))

    @property
    def _reminds(self) -> bool:
        """Whether it has responses with nothing but its progress. An infinite period asks for none."""
        return self.progress_seconds is not None and math.isfinite(self.progress_seconds)

    def answer(self, response: schema.Response) -> None:
        """For a request that needs no engine."""
        self._answer, self._values, self.started = response, schema.count_values(response), True
        self._signal(urgent=True)

    def submit(
        self,
        choices: list[EngineRequest],
        outputs: OutputProcessor | PoolingOutputs,
        length_penalty: float | None = None,
    ) -> None:
        """Raises RequestError if the engine refuses any. With a `length_penalty`, a prompt's choices are its beams."""
        self._outputs, self._eager, n = outputs, outputs.eager, outputs.samples
        self.metrics.queued_ts, self.metrics.num_choices = time.monotonic(), len(choices)
        self._token_values, self._prompt_values = outputs.token_values, [outputs.prompt_values] * len(choices)
        for index, choice in enumerate(choices):
            if self.error is not None:
                break
            left = self.deadline and self.deadline - time.monotonic()
            if left is not None and left <= 0:
                raise timed_out()
            with numbered(index // n, len(choices) // n):
                timed = replace(choice, ticket=self._ticket, timeout=left)
                self._outboxes.append(Outbox(partial(self._receive, index), listening=self._eager))
                if length_penalty is None:
                    request_id = self._engine.submit(timed, self._outboxes[-1])
                    self._cancels.append(partial(self._engine.cancel, request_id))
                elif index % n == n - 1:
                    self._cancels += [BeamSearch(self._engine, timed, length_penalty, self._outboxes[-n:]).cancel] * n
        if self.error is not None:  # set by another thread, which could not know the last id
            self.stop()
        self.started = True
        if self._reminds:
            _remind(ref(self), self._engine, self.progress_seconds or 0)
        if any(map(_PENDING, self._outboxes)):
            self._signal(urgent=True)

    def cancel(self) -> None:
        """Stop the work. Unless the request has ended, the next read raises ErrorKind.CANCELLED."""
        self.fail(cancelled())

    def stop(self, error: RequestError | None = None) -> None:
        """Has the engine end every choice."""
        for cancel in list(self._cancels):
            cancel(error)

    def fail(self, error: RequestError) -> None:
        if not self._ended and self.error is None:
            self.error = error
            self.stop()
            self._count()  # a caller that has left reads no more
            self._signal(urgent=True)

    def read(self) -> schema.Response | None:
        """The next response, or None if there is none now. It never blocks. Raises the request's error, once."""
        self.unread = self.urgent = False
        if self._ended:
            return None
        response = self._process(self._outputs) if self._outputs and self.started else self._answer
        if self.error is not None:
            if self._reminds and self.started and not self._error_announced:
                self._error_announced = True
                self._signal(urgent=True)
                return {"final": False, "waiting": False, "progress": self.progress()}
            self._end()
            raise self.error
        due, self._progress_due = self._progress_due, False
        if due and not response:
            return {"final": False, "waiting": True, "progress": self.progress()}
        if response:
            self._values = 0
            if self.log:
                self.log.add(response)
            if usage := response.get("usage"):
                self.metrics.num_prompt_tokens = usage["prompt_tokens"]
                self.metrics.num_cached_tokens = usage["cached_tokens"]
                self.metrics.num_generation_tokens = usage["completion_tokens"]
                if self._outputs and self._outputs.may_stop_early:  # its last token may have been a bare id
                    self.metrics.last_token_ts = time.monotonic()
            if self.progress_seconds and (response["final"] or not self._begun):
                response["progress"] = self.progress()
            self._begun = True
            if response["final"]:
                self._end()
        return response

    def progress(self) -> schema.Phases:
        self._note_scheduling()
        return self.metrics.progress(time.monotonic())

    def _note_scheduling(self) -> None:
        self.metrics.scheduled_ts = min(
            (each.scheduled_at for each in self._outboxes if each.scheduled_at), default=0.0
        )
        self.metrics.num_preemptions = sum(outbox.preemptions for outbox in self._outboxes)

    def _count(self) -> None:
        """Once. The totals are only of requests that reached the engine."""
        if not self._uncounted.acquire(blocking=False):
            return
        self._note_scheduling()
        if self.log:
            self.log.ended(self.error)
        if self._outputs and self._cancels:
            cut = "abort" if self.error and self.error.kind is ErrorKind.CANCELLED else "error"
            reasons = [reason or cut for reason in self._outputs.finish_reasons()]
            self._totals.add(reasons, None if self.error or "abort" in reasons else self.metrics)

    def _end(self) -> None:
        """The outboxes refer back to this stream. Left so, its prompts and images would wait for a collection."""
        self._count()
        self._ended, self._outputs = True, None
        for outbox in self._outboxes:
            outbox.notify = lambda _: None

    def _process(self, outputs: OutputProcessor | PoolingOutputs) -> schema.Response | None:
        while self._muted:
            self._muted.pop().listening = True
        for index, outbox in enumerate(self._outboxes):
            for output in outbox.take() if outbox.pending and self.error is None else ():
                if isinstance(output.error, Aborted) and isinstance(outputs, OutputProcessor):
                    output = replace(output, error=None, finish=FinishReason.ABORT)
                if output.error is None:
                    self._values += len(output.tokens) * self._token_values
                    for stopped in outputs.add(index, output):
                        self._cancels[stopped](None)
                elif not outputs.has_finished(index):
                    self.error = output.error
                    self.stop()
        try:
            return outputs.take()
        except RequestError as error:
            self.error = error
            return None

    def _receive(self, index: int, output: EngineOutput | None) -> None:
        if output is None:
            self._outboxes[index].listening = False
            self._muted.append(self._outboxes[index])
        else:
            times = self.metrics
            self._values += output.prompt_tokens * self._prompt_values[index]
            self._prompt_values[index] = 0
            if output.error is None:
                times.last_token_ts = time.monotonic()
                times.first_token_ts = times.first_token_ts or times.last_token_ts
                times.scheduled_ts = times.scheduled_ts or self._outboxes[index].scheduled_at
        final = output is not None and output.final
        if self.started and (self._eager or final):
            self._signal(final)

    def _signal(self, urgent: bool) -> None:
        if not self.unread or (urgent and not self.urgent):
            self.unread = True
            self.urgent |= urgent
            self._wake()


def _remind(weak: "ref[RequestStream]", engine: Engine, seconds: float) -> None:
    """Has a stream's reader look at it so often, for as long as it is open. The alarm keeps no stream alive."""

    def is_open() -> bool:
        return (stream := weak()) is not None and stream.open

    def ring() -> None:
        if stream := weak():
            stream._progress_due = True
            stream._signal(urgent=False)
            _remind(weak, engine, seconds)

    engine.set_alarm(time.monotonic() + seconds, ring, is_open)
