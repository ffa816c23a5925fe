"""Follows each HTTP request: its id, its line in the access log, and the counts by status."""

import json
import re
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from loguru import logger
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.caller import MAX_ID_CHARACTERS, Caller
from halimede.protocol.histogram import SECONDS
from halimede.serving.gateway.http import dialect_at, refusal, route_of

PROBES = ("/health", "/live", "/ping", "/metrics", "/load", "/get_load")  # too frequent to log
CLIENT_LEFT = 499  # nginx's

_METHODS = ("GET", "HEAD", "POST", "OPTIONS")
_TRACE_VALUE = re.compile(rb"[ -~]{1,512}")  # gRPC's metadata takes nothing else, and W3C lets a longer one be dropped


@dataclass(slots=True)
class Access:
    """In a request's scope, for its handler to add to."""

    caller: Caller
    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    model: str | None = None
    usage: schema.Usage | None = None
    first_at: float | None = None

    def line(self, scope: Scope, ended: float) -> str:
        """Whatever the caller wrote is in JSON's quotes, so it can forge no field and no line."""
        words = [f"{scope['method']:.20} {json.dumps(scope['path'][:200])} status={self.status}"]
        words += [f"id={json.dumps(self.caller.request_id)}"]
        words += [f"client={scope['client'][0]}"] if scope.get("client") else []
        words += [f"model={json.dumps(self.model)}"] if self.model else []
        if self.usage:
            words += [f"prompt_tokens={self.usage['prompt_tokens']} cached_tokens={self.usage['cached_tokens']}"]
            words += [f"output_tokens={self.usage['completion_tokens']}"]
        words += [f"first_token={self.first_at - self.began:.3f}s"] if self.first_at else []
        return " ".join([*words, f"total={ended - self.began:.3f}s"])


class HttpMetrics:
    """As vLLM has them, where `status` is a class such as 2xx. `code` is the status itself."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        labels = ["method", "handler"]
        self.requests = Counter("http_requests", "HTTP requests", [*labels, "status", "code"], registry=self.registry)
        self.seconds = Histogram(
            "http_request_duration_seconds", "Their whole time", labels, buckets=SECONDS, registry=self.registry
        )


class Follow:
    def __init__(
        self, app: ASGIApp, metrics: HttpMetrics, routes: Collection[str], unlogged: Collection[str] | None, ids: bool
    ) -> None:
        """`unlogged` are routes, or None for no log. With `ids`, the backend logs those that callers give."""
        self._app, self._metrics, self._routes, self._unlogged, self._ids = app, metrics, routes, unlogged, ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        too_long = len(given) > MAX_ID_CHARACTERS
        identity = given if given and not too_long else secrets.token_hex(16).encode()
        trace = [(name, headers.get(name.encode(), b"")) for name in ("traceparent", "tracestate")]
        context = tuple((name, value.decode()) for name, value in trace if _TRACE_VALUE.fullmatch(value))
        access = scope["access"] = Access(Caller(identity.decode(errors="replace"), self._ids and bool(given), context))

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                access.status = message["status"]
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", identity)]}
            await send(message)

        try:
            if too_long:
                problem = f"X-Request-Id has {len(given)} bytes, and the limit is {MAX_ID_CHARACTERS}"
                await refusal(dialect_at(scope), 400, problem, "invalid_argument")(scope, receive, noting)
            else:
                await self._app(scope, receive, noting)
        finally:
            self._record(scope, access)

    def _record(self, scope: Scope, access: Access) -> None:
        path, ended = route_of(scope), time.monotonic()
        if path not in PROBES:
            labels = (
                scope["method"] if scope["method"] in _METHODS else "other",
                path if path in self._routes else "none",
            )
            self._metrics.requests.labels(*labels, f"{access.status // 100}xx", access.status).inc()
            self._metrics.seconds.labels(*labels).observe(ended - access.began)
            if self._unlogged is not None and path not in self._unlogged:
                logger.info("{}", access.line(scope, ended))
