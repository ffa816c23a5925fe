"""Any OpenAI-compatible server."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
from loguru import logger
from pydantic_core import from_json

from halimede.measure.endpoints.base import (
    GREEDY,
    LOWEST_LOGPROB,
    Completion,
    Endpoint,
    Prompt,
    Score,
    finite,
    likeliest,
    source,
)
from halimede.measure.trace import LoadRequest, Trace
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.http import request_within

_EXTENSIONS = ("repetition_penalty", "cache_salt")  # vLLM's; a server that refuses one has no such default either
_KINDS = {400: ErrorKind.INVALID, 429: ErrorKind.OVERLOADED, 503: ErrorKind.UNAVAILABLE}
_RUNNING_USAGE = "continuous_usage_stats"  # vLLM's option: every chunk says how many tokens there are so far


def is_http(url: str | None) -> bool:
    return url is not None and url.lower().startswith(("http://", "https://"))


class OpenAIEndpoint(Endpoint):
    """Text needs only OpenAI's API. Token ids need vLLM's additions: /tokenize and return_tokens_as_token_ids.

    `url` is the server's root, its base URL or a completion route. `model` defaults to the first that it lists.
    """

    def __init__(
        self, url: str, model: str | None = None, api_key: str | None = None, timeout: float = 1800, chat: bool = False
    ) -> None:
        try:
            self._root = httpx.URL(url).copy_with(fragment=None)
        except httpx.InvalidURL as error:
            raise InvalidRequest("url", str(error)) from None
        if self._root.userinfo or self._root.query:
            raise InvalidRequest("url", "takes no user, password or query; give the key as the API key")
        path = self._root.path.rstrip("/")
        self._base = re.sub("(/chat)?/completions$", "", path) if path else "/v1"
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"
        self._stream_options = {"include_usage": True, _RUNNING_USAGE: True}
        self._refused: set[str] = set()
        self._timeout, self._warned = timeout, False
        self._length: int | None = None  # known after /tokenize
        self.url = url
        self.chat = chat or path.endswith("/chat/completions")
        self._model = model or self._first_model()

    @property
    def model(self) -> str:
        return self._model

    @property
    def max_model_len(self) -> int | None:
        return self._length

    def send(self, request: LoadRequest, trace: Trace, timeout: float) -> None:
        options = self._stream_options
        prompt = (
            {"messages": [{"role": "user", "content": request.prompt}]} if self.chat else {"prompt": request.prompt}
        )
        body = {"model": self.model, **prompt, **request.sampling, "stream": True, "stream_options": options}
        try:
            with self._open("/chat/completions" if self.chat else "/completions", body, timeout) as response:
                self._read(response, trace)
        except RequestError as error:
            if _RUNNING_USAGE not in options or _RUNNING_USAGE not in error.message or trace.times:
                raise
            self._stream_options = {"include_usage": True}
            self.send(request, trace, timeout)

    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        reply = self._post("/tokenize", source(text, chat) if chat else {"prompt": text}, versioned=False)
        self._length = reply.get("max_model_len")
        return reply["tokens"]

    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        if "logprobs" in sampling:
            sampling["return_tokens_as_token_ids"] = True
        route, given = ("/chat/completions", source(prompt, chat)) if chat else ("/completions", {"prompt": prompt})
        reply = self._post(route, given | sampling)
        choice = reply["choices"][0]
        text = choice["message"]["content"] or "" if chat else choice["text"]
        scores = [_score_by_id(*each) for each in _positions(choice)] if "logprobs" in sampling else []
        return Completion(text, len(scores) or (reply.get("usage") or {}).get("completion_tokens", 0), scores)

    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        scores = self.generate(tokens, **GREEDY, max_tokens=1, echo=True, logprobs=max(top, 1)).scores
        if [score.token for score in scores[1 : len(tokens)]] != tokens[1:]:
            raise RequestError(ErrorKind.INTERNAL, "the server did not echo the prompt's logprobs")
        return scores[1 : len(tokens)]

    def choose(self, prompt: str, endings: Sequence[str]) -> int:
        """Any ending among the likeliest next tokens beats all that are not, so one pass nearly always decides."""
        body = {**GREEDY, "max_tokens": 1, "prompt": prompt}
        try:
            reply = self._post("/completions", body | {"logprobs": 5 if "logprobs" in self._refused else 20})
        except RequestError as error:
            if error.kind is not ErrorKind.INVALID or "logprobs" not in error.message:
                raise
            self._refused.add("logprobs")  # OpenAI's own limit is 5
            reply = self._post("/completions", body | {"logprobs": 5})
        for _, _, top in _positions(reply["choices"][0])[:1]:
            if listed := [ending for ending in endings if top.get(ending, LOWEST_LOGPROB) > LOWEST_LOGPROB]:
                return endings.index(max(listed, key=top.__getitem__))
        echoes = []
        for ending in endings:
            reply = self._post("/completions", body | {"prompt": prompt + ending, "echo": True, "logprobs": 1})
            positions, length = _positions(reply["choices"][0]), reply["usage"]["prompt_tokens"]
            if len(positions) < length:
                raise RequestError(ErrorKind.INTERNAL, "the server cannot echo logprobs; use --mode generate")
            echoes.append([position[:2] for position in positions[1:length]])
        return likeliest(echoes)

    def _post(self, route: str, body: dict[str, Any], versioned: bool = True) -> dict[str, Any]:
        """Routes such as vLLM's /tokenize are not `versioned`: they lie beside /v1."""
        sent = {name: value for name, value in body.items() if name not in self._refused & {*_EXTENSIONS}}
        try:
            with self._open(route, {"model": self.model, **sent}, self._timeout, versioned) as response:
                return json.loads(response.read())
        except RequestError as error:
            named = [name for name in _EXTENSIONS if name in sent and name in error.message]
            if not named or sent.get("repetition_penalty", 1) != 1:
                raise
            self._refused.update(named)
            return self._post(route, body, versioned)

    def _read(self, response: httpx.Response, trace: Trace) -> None:
        usage: dict[str, Any] = {}
        counted, finished = 0, False
        for line in _lines(response):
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
                return json.loads(response.read())["data"][0]["id"]
            except (ValueError, LookupError, TypeError):
                raise RequestError(ErrorKind.UNAVAILABLE, f"{self.url} lists no model; give its name") from None

    @contextmanager
    def _open(
        self, route: str, body: dict[str, Any] | None, timeout: float, versioned: bool = True
    ) -> Iterator[httpx.Response]:
        """A successful response, which is cut off after `timeout` even if it keeps trickling."""
        url = self._root.copy_with(path=(self._base if versioned else self._base.removesuffix("/v1")) + route)
        method, content = ("POST", json.dumps(body)) if body else ("GET", None)
        try:
            with request_within(timeout, method, url, content=content, headers=self._headers) as response:
                if (status := response.status_code) != 200:
                    text = _error_text(next(response.iter_bytes(4096), b""))
                    raise RequestError(_KINDS.get(status, ErrorKind.INTERNAL), f"HTTP {status}: {text}")
                yield response
        except RequestError:
            raise
        except (TimeoutError, httpx.TimeoutException):
            raise RequestError(ErrorKind.DEADLINE, f"no end after {timeout:g} s") from None
        except (OSError, httpx.HTTPError, ValueError) as error:
            raise RequestError(ErrorKind.UNAVAILABLE, f"{self.url}: {error!r:.200}") from None


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own would also break at Unicode's line separators, which a model's text may hold."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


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


def _positions(choice: dict[str, Any]) -> list[tuple[str, float, dict[str, float]]]:
    """Each token's name, its logprob, and those of the likeliest tokens."""
    logprobs = choice.get("logprobs")
    if not logprobs:
        raise RequestError(ErrorKind.INTERNAL, "the server returned no logprobs")
    if logprobs.get("content"):  # llama.cpp answers completions in the shape of chat
        rows = [
            (each["token"], each["logprob"], {top["token"]: top["logprob"] for top in each["top_logprobs"][::-1]})
            for each in logprobs["content"]
        ]
    else:
        rows = list(zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))
    return [(name, finite(own), {key: finite(value) for key, value in (top or {}).items()}) for name, own, top in rows]


def _score_by_id(name: str, logprob: float, top: dict[str, float]) -> Score:
    if not name.startswith("token_id:"):
        raise RequestError(ErrorKind.INTERNAL, "the server ignores return_tokens_as_token_ids")
    return Score(int(name[9:]), logprob, {int(key[9:]): value for key, value in top.items()})
