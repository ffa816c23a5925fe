"""The way out: engine outputs become the replies to one call. Every text front end reads them here."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from halimede.llm.pipeline import Job, Pipeline
from halimede.llm.reply_size import bound_reply
from halimede.processing.detokenizer import Detokenizer
from halimede.processing.tokenizer import Tokenizer
from halimede.protocol import form
from halimede.protocol.errors import ErrorKind, RequestError, numbered, timed_out
from halimede.protocol.request import Finish, Output, Scored

_LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class Generation:
    """One generate call. It has no thread: the engine only queues outputs, and whoever reads does the text work.

    `wake` means "call `read`". It may be called on any thread, and must not block. A reader that is behind gets all
    that is pending in one reply. One thread at a time may read; any may cancel.
    """

    def __init__(self, pipeline: Pipeline, call: form.Generate, wake: Callable[[], None], served: bool = False) -> None:
        """A `served` call may wait for a thread, and its reply is bounded."""
        self.backlog = 0  # about how many values the next reply will hold
        self.urgent = False  # a choice's end or an error is pending, so a reader that paces itself should not wait
        self.first_output_at: float | None = None  # time.monotonic()
        self.last_output_at: float | None = None
        self._pipeline = pipeline
        self._call = call
        self._wake = wake
        self._samples: list[_Sample] = []
        self._request_ids: list[int] = []
        self._inbox: deque[tuple[int, Output]] = deque()
        self._touched: set[int] = set()
        self._usage: form.Usage = {"prompt_tokens": 0, "cached_tokens": 0, "completion_tokens": 0}
        self._open = 0
        self._error: RequestError | None = None
        self._reads_each_token = call.stream or bool(call.sampling.stop) or not call.parallel_tool_calls
        self._started = self.unread = self._ended = False
        self._served, self._ticket = served, pipeline.engine.ticket()
        self._deadline = None if call.timeout is None else time.monotonic() + min(call.timeout, threading.TIMEOUT_MAX)
        self._held: dict[int, list[tuple[int, Output]]] = {}  # by a prompt's first sample, until it has scored it
        if served and self._deadline:  # once it has started, the engine keeps the time
            late = weakref.ref(self)
            pipeline.engine.set_alarm(self._deadline, partial(_time_out, late), lambda: _preparing(late()))

    def start(self) -> None:
        """Tokenize and submit. This may take a while. A refusal comes out of `read`, before any reply."""
        try:
            if self._error is None:
                self._submit(self._pipeline.jobs(self._call))
        except RequestError as error:
            self.fail(error)
        if self._error is not None:  # perhaps set by another thread, which could not know the last request
            self._stop_all()
        self._open, self._started = len(self._samples), True
        if self._inbox:
            self._signal(urgent=True)

    def cancel(self) -> None:
        self.fail(RequestError(ErrorKind.CANCELLED, "the request was cancelled"))

    def fail(self, error: RequestError) -> None:
        if not self._ended and self._error is None:
            self._error = error
            self._stop_all()
            self._signal(urgent=True)

    def read(self) -> form.Reply | None:
        """The next reply, or None if there is none now. Raises the call's error, once."""
        self.unread = self.urgent = False
        if self._ended:
            return None
        while self._started and self._inbox and self._error is None:
            self._take_in_turn(*self._inbox.popleft())
        if self._error is not None:
            self._ended = True
            raise self._error
        if not self._touched or (self._open and not self._call.stream):
            return None
        choices = [self._samples[index].take() for index in sorted(self._touched)]
        self._touched.clear()
        self.backlog = 0
        self._ended = not self._open
        return {"choices": choices, "usage": self._usage.copy(), "final": self._ended}

    def _submit(self, jobs: list[Job]) -> None:
        engine, call, n = self._pipeline.engine, self._call, self._call.sampling.n
        if self._served:
            bound_reply(call, jobs, engine.checkpoint.max_model_len, engine.config.max_output_len)
        self._samples = [_Sample(index, job, self._pipeline, call) for index, job in enumerate(jobs)]
        if call.sampling.prompt_logprobs is not None:
            self._held = {first: [] for first in range(0, len(jobs), n)}
        for index, job in enumerate(jobs):
            if self._error is not None:
                return
            if self._deadline and (left := self._deadline - time.monotonic()) <= 0:
                raise timed_out()
            request = replace(job.request, ticket=self._ticket, timeout=left if self._deadline else None)
            with numbered(index // n, len(jobs) // n):
                self._request_ids.append(engine.submit(request, partial(self._receive, index)))

    def _receive(self, index: int, output: Output) -> None:
        sampling, sample = self._call.sampling, self._samples[index]
        self.backlog += len(output.tokens) * (1 + (sampling.logprobs or 0))
        if not sample.heard and (self._call.return_prompt or sampling.prompt_logprobs is not None):
            self.backlog += output.prompt_tokens * (1 + (sampling.prompt_logprobs or 0))
        sample.heard = True
        self.last_output_at = time.monotonic()
        self.first_output_at = self.first_output_at or self.last_output_at
        self._inbox.append((index, output))
        if self._started and (self._reads_each_token or output.final):
            self._signal(output.final)

    def _signal(self, urgent: bool) -> None:
        if not self.unread or (urgent and not self.urgent):
            self.unread = True
            self.urgent |= urgent
            self._wake()

    def _take_in_turn(self, index: int, output: Output) -> None:
        """Every sample's first delta has the prompt's logprobs, which only the first sample computes."""
        first = index - index % self._call.sampling.n
        if index != first and first in self._held and output.error is None:
            self._held[first].append((index, output))
            return
        self._take(index, output)
        for later in self._held.pop(index, ()):
            self._take(*later)

    def _take(self, index: int, output: Output) -> None:
        sample = self._samples[index]
        if sample.finished:  # the engine ran ahead of a stop string
            return
        if output.error is not None:
            self._error = output.error
            self._stop_all()
            return
        if not sample.begun and index % self._call.sampling.n == 0:
            self._usage["prompt_tokens"] += output.prompt_tokens
            self._usage["cached_tokens"] += output.cached_tokens
        self._usage["completion_tokens"] += sample.add(output, self._samples[index - index % self._call.sampling.n])
        self._touched.add(index)
        if sample.finished:
            self._open -= 1
            if not output.final:
                self._pipeline.engine.cancel(self._request_ids[index])

    def _stop_all(self) -> None:
        for request_id in list(self._request_ids):
            self._pipeline.engine.cancel(request_id)


class _Sample:
    """Gathers one choice's next delta."""

    def __init__(self, index: int, job: Job, pipeline: Pipeline, call: form.Generate) -> None:
        self.heard = self.begun = self.finished = False
        self._about_prompt: form.Choice = {}
        self._job = job
        self._pipeline = pipeline
        self._call = call
        self._delta: form.Choice = {"index": index, "text": "", "token_ids": []}
        self._detokenizer = None
        if (tokenizer := pipeline.tokenizer) and job.params.detokenize:
            markers = [pipeline.tool_format.opening, pipeline.tool_format.closing] if job.tools else []
            keep = [token for marker in markers if (token := tokenizer.token_id(marker)) is not None]
            self._detokenizer = Detokenizer(tokenizer, job.params, keep)

    def add(self, output: Output, first: "_Sample") -> int:
        """Take the output's tokens up to the choice's end, and return their count. `first` has the same prompt."""
        if not self.begun:
            self.begun = True
            first._about_prompt = first._about_prompt or self._describe_prompt(output)
            self._delta |= first._about_prompt
        delta, detokenizer, tools = self._delta, self._detokenizer, self._job.tools
        end = len(output.tokens) if output.finish is Finish.STOP else None
        for count, token in enumerate(output.tokens, 1):
            delta["token_ids"].append(token)
            if output.logprobs is not None:
                delta.setdefault("logprobs", []).append(_scored(output.logprobs[count - 1], self._pipeline.tokenizer))
            if count == end and token not in self._pipeline.end_tokens:
                delta["stop_reason"] = token
            if detokenizer is None or (count == end and not self._job.params.include_stop_str_in_output):
                continue
            self._write(detokenizer.add(token))
            if detokenizer.stopped_by is not None:
                delta["stop_reason"] = detokenizer.stopped_by
            if detokenizer.stopped_by is not None or (tools and tools.complete and not self._call.parallel_tool_calls):
                self._finish("stop")
                return count
        if output.finish is not None:
            self._finish("stop" if output.finish is Finish.STOP else "length")
        return len(output.tokens)

    def take(self) -> form.Choice:
        delta, self._delta = self._delta, {"index": self._delta["index"], "text": "", "token_ids": []}
        if self._job.tools:
            delta["text"], calls = self._job.tools.take()
            if calls:
                delta["tool_calls"] = calls
        return delta

    def _write(self, text: str) -> None:
        if self._job.tools:
            self._job.tools.feed(text)
        else:
            self._delta["text"] += text

    def _finish(self, reason: str) -> None:
        self.finished = True
        if self._detokenizer:
            self._write(self._detokenizer.flush())
        if tools := self._job.tools:
            tools.finish()
            if reason == "stop" and tools.calls == tools.complete > 0:
                reason = "tool_calls"
        self._delta["finish_reason"] = reason

    def _describe_prompt(self, output: Output) -> form.Choice:
        about: form.Choice = {}
        ids, text, tokenizer = list(self._job.request.prompt), self._job.prompt_text, self._pipeline.tokenizer
        if (kept := output.prompt_tokens) < len(ids):
            ids, text = ids[:kept] if self._pipeline.engine.config.truncation == "cut_end" else ids[-kept:], None
        if self._call.return_prompt:
            about["prompt_token_ids"] = ids
            about["prompt_text"] = tokenizer.decode(ids) if text is None and tokenizer else text or ""
        if self._job.params.prompt_logprobs is not None:
            later = [_scored(scored, tokenizer) for scored in output.prompt_logprobs or []]
            about["prompt_logprobs"] = [_token(ids[0], tokenizer), *later]
        return about


def _preparing(generation: Generation | None) -> bool:
    return generation is not None and not generation._started


def _time_out(reference: "weakref.ref[Generation]") -> None:
    if generation := reference():
        generation.fail(timed_out())


def _token(token: int, tokenizer: Tokenizer | None) -> form.TokenLogprob:
    data = tokenizer.token_bytes(token) if tokenizer else b""
    try:
        return {"id": token, "text": data.decode()}
    except UnicodeDecodeError:
        return {"id": token, "text": data.decode(errors="replace"), "bytes": list(data)}


def _scored(scored: Scored, tokenizer: Tokenizer | None) -> form.TokenLogprob:
    def entry(token: int, logprob: float, rank: int) -> form.TokenLogprob:
        return _token(token, tokenizer) | {"logprob": max(logprob, _LOWEST_LOGPROB), "rank": rank}

    top = [entry(token, logprob, rank) for rank, (token, logprob) in enumerate(scored.top, 1)]
    return entry(scored.token, scored.logprob, scored.rank) | {"top": top}
