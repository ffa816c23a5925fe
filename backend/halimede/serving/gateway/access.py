"""Follows each HTTP request: its id, its line in the access log, and the counts by status."""

import json
import re
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from loguru import logger
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.caller import MAX_ID_CHARACTERS, Caller
from halimede.protocol.histogram import SECONDS
from halimede.serving.gateway.http import dialect_at, refusal, route_of
from halimede.serving.gateway.quotas import Charge, Quotas
from halimede.serving.gateway.settings import GatewaySettings
from halimede.serving.gateway.tenants import Tenant

PROBES = ("/health", "/live", "/ping", "/metrics", "/load", "/get_load")  # too frequent to log
CLIENT_LEFT = 499  # nginx's

_NOT_TAKEN = (400, 429, 503)
_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
_TRACE_VALUE = re.compile(rb"[ -~]{1,512}")  # gRPC's metadata takes nothing else, and W3C lets a longer one be dropped


@dataclass(slots=True)
class Access:
    """In a request's scope, for its handler to add to."""

    caller: Caller
    began: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    reason: str | None = None  # of a failure
    tenant: Tenant | None = None
    charge: Charge | None = None
    model: str | None = None
    request: schema.AnyRequest | None = None
    usage: schema.Usage | None = None
    finish_reasons: list[str] = field(default_factory=list)
    progress: schema.Phases | None = None
    sent_at: float = 0.0  # to the engine
    first_at: float | None = None
    progress_at: float | None = None  # when `progress` came, unless that was at the request's end

    @property
    def tenant_name(self) -> str | None:
        return self.tenant.name if self.tenant and self.tenant.named else None

    def note(self, response: schema.Response, now: float) -> None:
        if "usage" in response:
            self.usage = response["usage"]
            if self.charge:
                self.charge.update(self.usage)
            for choice in response.get("choices", ()):
                if "finish_reason" in choice:
                    self.finish_reasons.append(choice["finish_reason"])
        if "progress" in response:
            going_on = response.get("waiting", not response["final"])
            self.progress, self.progress_at = response["progress"], now if going_on else None

    def refund_if_refused(self) -> None:
        if self.charge and self.progress is None and self.status in _NOT_TAKEN:
            self.charge.settle(0)

    def close_charge(self) -> None:
        if self.charge:
            self.refund_if_refused()
            self.charge.close()
            self.charge = None

    def phases(self, ended: float) -> dict[str, float]:
        """If the client left, the phase that was last heard of lasts until then."""
        if (told := self.progress) is None:
            return {}
        phases = {
            "prepare": told["prepare"],
            "queue": told["queue"],
            "prompt": told["prompt"],
            "decode": told["decode"],
        }
        if self.progress_at is not None:
            phases[next((name for name in ("decode", "prompt") if phases[name]), "queue")] += ended - self.progress_at
        return phases

    def line(self, scope: Scope, ended: float) -> str:
        """Whatever the caller wrote is in JSON's quotes, so it can forge no field and no line."""
        words = [f"{scope['method']:.20} {json.dumps(scope['path'][:200])} status={self.status}"]
        words += [f"id={json.dumps(self.caller.request_id)}"]
        words += [f"client={scope['client'][0]}"] if scope.get("client") else []
        words += [f"tenant={json.dumps(self.tenant_name)}"] if self.tenant_name else []
        words += [f"model={json.dumps(self.model)}"] if self.model else []
        if self.usage:
            words += [f"prompt_tokens={self.usage['prompt_tokens']} cached_tokens={self.usage['cached_tokens']}"]
            words += [f"output_tokens={self.usage['completion_tokens']}"]
        words += [f"first_token={self.first_at - self.began:.3f}s"] if self.first_at else []
        words += [f"total={ended - self.began:.3f}s"]
        words += [f"{name}={seconds:.3f}s" for name, seconds in self.phases(ended).items()]
        words += [f"preemptions={self.progress['preemptions']}"] if self.progress else []
        reason = self.reason or "the client left" * (self.status == CLIENT_LEFT)
        return " ".join([*words, f"reason={json.dumps(reason)}"] if reason else words)


class HttpMetrics:
    """As vLLM has them, where `status` is a class such as 2xx. `code` is the status itself."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        labels = ["method", "handler"]
        self.requests = Counter("http_requests", "HTTP requests", [*labels, "status", "code"], registry=self.registry)
        self.seconds = Histogram(
            "http_request_duration_seconds", "Their whole time", labels, buckets=SECONDS, registry=self.registry
        )
        own: dict[str, Any] = {"namespace": "halimede_tenant", "registry": self.registry}
        self._requests = Counter("requests", "A tenant's requests", ["tenant", "code"], **own)
        self._tokens = Counter("tokens", "Its prompt, cached and output tokens", ["tenant", "kind"], **own)
        self._waits = Histogram(
            "first_token_seconds", "The engine's time to its first tokens", ["tenant"], buckets=SECONDS, **own
        )

    def count_tenant(self, name: str, access: Access) -> None:
        self._requests.labels(name, access.status).inc()
        if usage := access.usage:
            self._tokens.labels(name, "prompt").inc(usage["prompt_tokens"])
            self._tokens.labels(name, "cached").inc(usage["cached_tokens"])
            self._tokens.labels(name, "output").inc(usage["completion_tokens"])
            if told := access.progress:
                self._waits.labels(name).observe(told["prepare"] + told["queue"] + told["prompt"])


class Follow:
    def __init__(
        self,
        app: ASGIApp,
        metrics: HttpMetrics,
        routes: Collection[str],
        settings: GatewaySettings,
        quotas: Quotas,
        trace: Callable[[Access, float], None] | None,
    ) -> None:
        self._app, self._metrics, self._routes, self._quotas, self._trace = app, metrics, routes, quotas, trace
        self._unlogged, self._ids = settings.unlogged, settings.backend_logs_ids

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
                access.refund_if_refused()
                limits = self._quotas.headers(access.tenant) if access.tenant and access.tenant.named else []
                message = {**message, "headers": [*message.get("headers", ()), (b"x-request-id", identity), *limits]}
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                access.close_charge()  # the client's next request may come before this one's handler has returned

        try:
            if too_long:
                problem = f"X-Request-Id has {len(given)} bytes, and the limit is {MAX_ID_CHARACTERS}"
                await refusal(dialect_at(scope), 400, problem, "invalid_argument")(scope, receive, noting)
            else:
                await self._app(scope, receive, noting)
        finally:
            access.close_charge()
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
            if name := access.tenant_name:
                self._metrics.count_tenant(name, access)
            if self._trace:
                self._trace(access, ended)
            if self._unlogged is not None and path not in self._unlogged:
                logger.info("{}", access.line(scope, ended))
