"""Beam search, above the engine. At each step, each beam is a request for one token's likeliest alternatives."""

import threading
import time
from dataclasses import dataclass, replace
from functools import partial

from halimede.engine.engine import Engine
from halimede.protocol.errors import Aborted, RequestError, cancelled
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineOutput, EngineRequest, FinishReason, Outbox, PositionLogprobs


@dataclass(frozen=True, slots=True)
class _Beam:
    steps: tuple[tuple[PositionLogprobs, str | None], ...] = ()  # each token, with the version of its weights
    logprob: float = 0.0
    ended: bool = False  # on an end token

    @property
    def tokens(self) -> list[int]:
        return [scored.token for scored, _ in self.steps]


class BeamSearch:
    """One prompt's search. It has no thread: the engine's call it, and the last answer of a step begins the next."""

    def __init__(self, engine: Engine, request: EngineRequest, length_penalty: float, outboxes: list[Outbox]) -> None:
        """The best beams go to the outboxes, in order. Raises RequestError if the engine refuses the prompt."""
        self._engine, self._outboxes, self._penalty, self._width = engine, outboxes, length_penalty, len(outboxes)
        self._whole, self._params = engine.examine(request), request.params
        alternatives = max(2 * self._width, self._width + len(self._whole.ends), self._params.logprobs or 0)
        one = SamplingParams(temperature=0, max_tokens=1, logprobs=alternatives)
        self._request = replace(request, params=one, media=self._whole.media)
        self._deadline = request.timeout and time.monotonic() + request.timeout
        self._lock = threading.RLock()
        self._beams, self._completed = [_Beam()], list[_Beam]()
        self._answers: dict[int, EngineOutput] = {}
        self._ids: list[int] = []
        self._cached, self._over = 0, False
        with self._lock:
            self._step()

    def cancel(self, error: RequestError | None = None) -> None:
        self._receive(0, EngineOutput(error=error or cancelled()))

    def _step(self) -> None:
        self._answers, self._ids, number = {}, [], len(self._beams[0].steps) + 1
        left = self._deadline and max(self._deadline - time.monotonic(), 1e-9)
        for index, beam in enumerate(self._beams):
            request = replace(self._request, prompt=self._whole.tokens + beam.tokens, timeout=left, beam_step=number)
            self._ids.append(self._engine.submit(request, Outbox(partial(self._receive, index))))

    def _receive(self, index: int, output: EngineOutput | None) -> None:
        assert output
        with self._lock:
            if self._over:
                return
            if isinstance(output.error, Aborted):
                return self._finish(FinishReason.ABORT)
            if output.error:
                return self._fail(output.error)
            if not self._beams[0].steps:
                self._cached, self._outboxes[0].scheduled_at = output.cached_tokens, time.monotonic()
            self._answers[index] = output
            if len(self._answers) == len(self._beams):
                self._advance()

    def _advance(self) -> None:
        whole, going_on = self._whole, []
        for index, beam in enumerate(self._beams):
            answer = self._answers[index]
            assert answer.logprobs
            top = answer.logprobs[0].top
            for rank, (token, logprob) in enumerate(top, 1):
                scored = PositionLogprobs(token, logprob, rank, top[: self._params.logprobs or 0])
                longer = _Beam((*beam.steps, (scored, answer.version)), beam.logprob + logprob, token in whole.ends)
                if not longer.ended:
                    going_on.append(longer)
                elif len(beam.steps) >= self._params.min_tokens and rank <= 2 * self._width:
                    self._completed.append(longer)
        self._completed = self._best(self._completed)
        self._beams = self._best(going_on)
        if not self._beams or whole.prompt_length + len(self._beams[0].steps) >= whole.limit:
            return self._finish(whole.limit_reason)
        try:
            self._step()
        except RequestError as error:
            self._fail(error)

    def _best(self, beams: list[_Beam]) -> list[_Beam]:
        def score(beam: _Beam) -> float:
            return beam.logprob / (self._whole.prompt_length + len(beam.steps) - beam.ended) ** self._penalty

        return sorted(beams, key=score, reverse=True)[: self._width]

    def _finish(self, reason: FinishReason) -> None:
        self._stop()
        best = self._best(self._completed + self._beams)
        for outbox, beam in zip(self._outboxes, best + [_Beam()] * self._width, strict=False):
            wanted = self._params.logprobs is not None
            outputs = [
                EngineOutput([scored.token], [scored] if wanted else None, version=version)
                for scored, version in beam.steps
            ] or [EngineOutput()]
            outputs[-1].finish = FinishReason.STOP if beam.ended else reason
            for output in outputs:
                output.prompt_tokens, output.cached_tokens = self._whole.prompt_length, self._cached
            outbox.pending += outputs
            outbox.notify(outputs[-1])

    def _fail(self, error: RequestError) -> None:
        if not self._over:
            self._stop()
            for outbox in self._outboxes:
                outbox.pending.append(output := EngineOutput(error=error))
                outbox.notify(output)

    def _stop(self) -> None:
        self._over = True
        for request_id in self._ids:
            self._engine.cancel(request_id)
