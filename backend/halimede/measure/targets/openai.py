"""Streamed completions from any OpenAI-compatible server."""

import itertools
import json
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from loguru import logger
from pydantic_core import from_json

from halimede.measure.load import Job, Trace
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError

_KINDS = {400: ErrorKind.INVALID, 429: ErrorKind.OVERLOADED, 503: ErrorKind.UNAVAILABLE}
_RUNNING_USAGE = "continuous_usage_stats"  # vLLM's option: every chunk says how many tokens there are so far


def is_http(url: str | None) -> bool:
    return url is not None and url.lower().startswith(("http://", "https://"))


class OpenAITarget:
    """`url` is the server's root, its base URL or a completion route. `model` defaults to the first that it lists."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None, chat: bool = False) -> None:
        try:
            parts = urlsplit(url)
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise InvalidRequest("url", str(error)) from None
        self._connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        path = parts.path.rstrip("/")
        self._base = re.sub("(/chat)?/completions$", "", path) if path else "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._stream_options = {"include_usage": True, _RUNNING_USAGE: True}
        self._warned = False
        self.url = url
        self.chat = chat or path.endswith("/chat/completions")
        self.model = model or self._first_model()

    def send(self, job: Job, trace: Trace, timeout: float) -> None:
        options = self._stream_options
        prompt = {"messages": [{"role": "user", "content": job.prompt}]} if self.chat else {"prompt": job.prompt}
        body = {"model": self.model, **prompt, **job.sampling, "stream": True, "stream_options": options}
        try:
            with self._open("/chat/completions" if self.chat else "/completions", body, timeout) as response:
                self._read(response, trace)
        except RequestError as error:
            if _RUNNING_USAGE not in options or _RUNNING_USAGE not in error.message or trace.times:
                raise
            self._stream_options = {"include_usage": True}
            self.send(job, trace, timeout)

    def post(self, route: str, body: dict[str, Any], timeout: float, versioned: bool = True) -> Any:
        """The JSON answer to one request. Routes such as vLLM's /tokenize are not `versioned`: they lie beside /v1."""
        with self._open(route, body, timeout, versioned) as response:
            return json.load(response)

    def cache_counts(self) -> None:
        """Each response's usage has them."""

    def close(self) -> None:
        """Each request has a connection of its own."""

    def _read(self, response: HTTPResponse, trace: Trace) -> None:
        usage: dict[str, Any] = {}
        counted, finished = 0, False
        for line in response:
            if not line.startswith(b"data:"):
                continue
            if line[5:].strip() == b"[DONE]":
                finished = True
                break
            event = from_json(line[5:])
            if event.get("error"):
                raise RequestError(ErrorKind.INTERNAL, _error_text(line[5:]))
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                has_text = choice.get("text") or any(delta.get(key) for key in delta if key != "role")
                finished = finished or bool(choice.get("finish_reason"))
                # Usage that first shows on the last chunk is a total of all the chunks, so it is shared out below.
                running = event.get("usage") and (counted or not finished)
                trace.add(usage["completion_tokens"] - counted if running else int(bool(has_text)))
                counted = usage["completion_tokens"] if running else counted
        if not finished:
            raise RequestError(ErrorKind.UNAVAILABLE, "the stream closed before its end")
        if usage:
            trace.prompt_tokens = usage["prompt_tokens"]
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            if trace.counts and trace.tokens != usage["completion_tokens"]:
                trace.counts = _share_out(usage["completion_tokens"], trace.counts)
        elif not self._warned:
            self._warned = True
            logger.warning("The server reports no usage, so each chunk of text counts as one token")

    def _first_model(self) -> str:
        with self._open("/models", None, 30) as response:
            try:
                return json.load(response)["data"][0]["id"]
            except (ValueError, LookupError, TypeError):
                raise RequestError(ErrorKind.UNAVAILABLE, f"{self.url} lists no model; give its name") from None

    @contextmanager
    def _open(
        self, route: str, body: dict[str, Any] | None, timeout: float, versioned: bool = True
    ) -> Iterator[HTTPResponse]:
        """A successful response, which is cut off after `timeout` even if it keeps trickling."""
        connection = self._connection(*self._address, timeout=timeout)
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(timeout, expire)
        timer.daemon = True
        try:
            connection.connect()
            link = connection.sock
            timer.start()
            method, content = ("POST", json.dumps(body)) if body else ("GET", None)
            base = self._base if versioned else self._base.removesuffix("/v1")
            connection.request(method, base + route, content, self._headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    kind = _KINDS.get(response.status, ErrorKind.INTERNAL)
                    raise RequestError(kind, f"HTTP {response.status}: {_error_text(response.read(4096))}")
                yield response
        except (OSError, HTTPException, RequestError, ValueError) as error:
            if expired.is_set() or isinstance(error, TimeoutError):
                raise RequestError(ErrorKind.DEADLINE, f"no end after {timeout:g} s") from None
            if isinstance(error, RequestError):
                raise
            raise RequestError(ErrorKind.UNAVAILABLE, f"{self.url}: {error!r:.200}") from None
        finally:
            timer.cancel()
            connection.close()


def _share_out(total: int, counts: list[int]) -> list[int]:
    """`total` tokens spread over the chunks in proportion to `counts`."""
    weight = sum(counts)
    if not weight:
        return [*counts[:-1], total]
    reached = [-(-total * part // weight) for part in itertools.accumulate(counts, initial=0)]
    return [after - before for before, after in itertools.pairwise(reached)]


def _error_text(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"])[:500]
    except (ValueError, LookupError, TypeError):
        return data.decode(errors="replace")[:500]
