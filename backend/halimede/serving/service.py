"""Answers the calls of Halimede's own form from an engine. It knows no transport: Triton and the gateway use it."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Protocol
from weakref import WeakValueDictionary

import psutil
from loguru import logger

import halimede
from halimede.engine.engine import Engine
from halimede.llm.generation import Generation
from halimede.llm.pipeline import Pipeline
from halimede.protocol import form
from halimede.protocol.errors import ErrorKind, RequestError

_THREADS = 2  # one long prompt does not hold up the others
_SLOW_THREADS = 4  # for images, and as many for grammars, so that plain text waits for neither


class Exchange(Protocol):
    """A call in progress. One thread at a time may read; any may cancel."""

    urgent: bool  # an end or an error is pending; `wake` is called again when this turns true
    unread: bool  # `wake` has been called since the last read
    backlog: int  # about how many values the next reply holds; past HEAVY_VALUES, read it on a thread of its own
    first_output_at: float | None  # time.monotonic() of the engine's first output
    last_output_at: float | None

    def read(self) -> form.Reply | None:
        """All that is pending as one reply, or None. It never blocks. Raises the call's RequestError, once."""

    def cancel(self) -> None:
        """Stop the work. Unless the call has ended, the next read raises ErrorKind.CANCELLED."""


class Service:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pipeline = Pipeline(engine)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="halimede-processor")
        self._media_threads = ThreadPoolExecutor(_SLOW_THREADS, thread_name_prefix="halimede-media")
        self._grammar_threads = ThreadPoolExecutor(_SLOW_THREADS, thread_name_prefix="halimede-grammar")
        self._room = threading.Semaphore(max(engine.config.max_queue_size, 64))  # calls not yet tokenized
        self._by_id: WeakValueDictionary[str, Exchange] = WeakValueDictionary()

    def open(self, call: form.Call, wake: Callable[[], None]) -> Exchange:
        """Begin a call, and return at once. `wake` means "read"; any thread may call it, even before this returns."""
        exchange = (
            Generation(self.pipeline, call, wake, served=True)
            if isinstance(call, form.Generate)
            else _Question(lambda: self._answer(call), wake)
        )
        if isinstance(call, form.Generate) and call.call_id:
            self._by_id[call.call_id] = exchange
        if isinstance(call, form.Describe | form.Cancel):  # these must not wait behind prompts
            _start(exchange)
        elif not self._room.acquire(blocking=False):
            exchange.fail(RequestError(ErrorKind.OVERLOADED, "too many requests are waiting to be tokenized"))
        else:
            threads = self._threads
            if isinstance(call, form.Prompted) and (call.has_media or call.may_compile):
                threads = self._media_threads if call.has_media else self._grammar_threads
            try:
                threads.submit(_start, exchange).add_done_callback(lambda _: self._room.release())
            except RuntimeError:
                exchange.fail(RequestError(ErrorKind.UNAVAILABLE, "the server is shutting down"))
        return exchange

    def close(self) -> None:
        """Hand the calls already opened to the engine, and refuse new ones. The engine stays open."""
        self._threads.shutdown()
        self._media_threads.shutdown()
        self._grammar_threads.shutdown()

    def _answer(self, call: form.Describe | form.Tokenize | form.Detokenize | form.Cancel) -> form.Reply:
        if isinstance(call, form.Cancel):
            if exchange := self._by_id.get(call.call_id):
                exchange.cancel()
            return {"found": exchange is not None, "final": True}
        if isinstance(call, form.Describe):
            return {"description": self._describe(call.memory), "final": True}
        if isinstance(call, form.Detokenize):
            return {"text": self.pipeline.detokenize(call.token_ids, call.skip_special_tokens), "final": True}
        if any(not isinstance(prompt, str) for prompt in call.prompts or ()):
            raise RequestError(ErrorKind.INVALID, "must be text", "prompt")
        ids = [prompt.token_ids for _, prompt in self.pipeline.prompts(call)]
        reply: form.Reply = {"token_ids": ids, "max_model_len": self.engine.checkpoint.max_model_len, "final": True}
        if call.return_pieces:
            piece = self.pipeline.processor.need_tokenizer("prompt").piece
            reply["pieces"] = [[piece(token) for token in each] for each in ids]
        return reply

    def _describe(self, memory: bool) -> form.Description:
        config, checkpoint, tokenizer = self.engine.config, self.engine.checkpoint, self.pipeline.tokenizer
        return {
            "name": config.served_model_name or config.model,
            "exact_name": config.served_model_name is not None,
            "model": config.model,
            "halimede_version": halimede.__version__,
            "ready": self.engine.ready,
            "max_model_len": checkpoint.max_model_len,
            "vocab_size": checkpoint.vocab_size,
            "eos_token_ids": sorted(self.pipeline.end_tokens),
            "special_token_ids": sorted(tokenizer.special_ids) if tokenizer else [],
            "chat": self.pipeline.processor.chat_template is not None,
            "defaults": self.pipeline.defaults,
            "settings": config.model_dump(mode="json"),
            "config": checkpoint.config,
            "stats": asdict(self.engine.stats()),
            "memory_bytes": _resident_bytes() if memory else None,
        }


class _Question:
    """A call with one reply, which a function computes."""

    urgent = True
    unread = False
    backlog = 0
    first_output_at: float | None = None
    last_output_at: float | None = None

    def __init__(self, answer: Callable[[], form.Reply], wake: Callable[[], None]) -> None:
        self._answer = answer
        self._wake = wake
        self._outcomes: list[form.Reply | RequestError] = []  # the first one counts
        self._ended = False

    def start(self) -> None:
        if not self._outcomes:
            self.backlog = form.reply_values(reply := self._answer())
            self._outcomes.append(reply)
            self._wake()

    def fail(self, error: RequestError) -> None:
        self._outcomes.append(error)
        self._wake()

    def cancel(self) -> None:
        if not self._ended:
            self.fail(RequestError(ErrorKind.CANCELLED, "the request was cancelled"))

    def read(self) -> form.Reply | None:
        if self._ended or not self._outcomes:
            return None
        self._ended = True
        if isinstance(outcome := self._outcomes[0], RequestError):
            raise outcome
        return outcome


def _start(exchange: Generation | _Question) -> None:
    try:
        exchange.start()
    except RequestError as error:
        exchange.fail(error)
    except BaseException as error:  # a panic in a Rust library is no Exception, and the call must still end
        logger.error("A request failed while being prepared: {}", type(error).__name__)  # its text may quote the prompt
        exchange.fail(RequestError(ErrorKind.INTERNAL, f"{type(error).__name__}: {error!s:.300}"))


def _resident_bytes() -> int:
    """Of this process and of the ranks that it started."""
    total, process = 0, psutil.Process()
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    return total
