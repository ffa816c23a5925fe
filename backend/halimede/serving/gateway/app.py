"""The gateway's routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError, shutting_down
from halimede.serving.dialects.http import HttpDialect
from halimede.serving.dialects.openai.generation import Generation
from halimede.serving.dialects.openai.responses import Responses
from halimede.serving.dialects.routes import BY_PATH
from halimede.serving.dialects.store import ResponseStore
from halimede.serving.gateway.access import Access, Follow, HttpMetrics
from halimede.serving.gateway.asgi import CatchFailures, UnderPrefix, WhileConnected
from halimede.serving.gateway.http import aside, dialect_at, failure, read_body
from halimede.serving.gateway.keys import RequireKey, salt_for
from halimede.serving.gateway.models import ANSWER_SECONDS, EngineClient, Models, Served, UnknownModel
from halimede.serving.gateway.quotas import Quotas, estimate_tokens
from halimede.serving.gateway.relay import Relay
from halimede.serving.gateway.rollouts import ROUTES as ROLLOUT_ROUTES
from halimede.serving.gateway.rollouts import RolloutRoutes
from halimede.serving.gateway.settings import GatewaySettings
from halimede.serving.gateway.stored import StoredRoutes
from halimede.serving.gateway.tenants import Tenants
from halimede.serving.metrics import exposition
from halimede.version import __version__

if TYPE_CHECKING:
    from halimede.serving.gateway.tracing import Tracing

_EXPIRY_SECONDS = 10.0


def create_app(
    client: EngineClient, settings: GatewaySettings | None = None, metrics_url: str | None = None
) -> FastAPI:
    """The engine need not be up yet, and may restart. /metrics relays `metrics_url` too, if there is one."""
    settings = settings or GatewaySettings()

    tracing = _tracing(settings.traces_endpoint) if settings.traces_endpoint else None
    routes = GatewayRoutes(client, metrics_url, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.loop = asyncio.get_running_loop()
        expiry = asyncio.create_task(_expire(routes.stored.store))
        yield
        expiry.cancel()
        if tracing:
            await asyncio.to_thread(tracing.close)
        await client.close()

    async def on_error(request: Request, error: Exception) -> Response:
        return failure(dialect_at(request.scope), error)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.routes = routes
    for path, dialect in BY_PATH.items():
        app.add_route(path, partial(routes.post, dialect), ["POST"])
    gets: dict[str, Any] = {
        "/models": routes.models,
        "/v1/models": routes.models,
        "/v1/models/{name:path}": routes.model,
    }
    gets |= {"/health": routes.health, "/live": routes.live, "/version": routes.version, "/metrics": routes.metrics}
    for path, handler in (gets | {"/load": routes.load, "/get_load": routes.load}).items():
        app.add_route(path, handler)
    app.add_route("/ping", routes.health, ["GET", "POST"])
    for prefix in Responses.paths:
        app.add_route(prefix + "/{name}", routes.stored.response, ["GET", "DELETE"])
        app.add_route(prefix + "/{name}/input_items", routes.stored.input_items)
    rollouts = RolloutRoutes(routes.served, settings.admin_key)
    for path, route in ROLLOUT_ROUTES.items():
        app.add_route(path, partial(rollouts.call, route), [route.method])
    for kind in (RequestError, UnknownModel, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, on_error)

    app.add_middleware(CatchFailures)  # each wraps those before it
    if settings.api_keys or settings.tenants_file or settings.admin_key:
        admin_keys = [settings.admin_key] if settings.admin_key else []
        app.add_middleware(RequireKey, Tenants(settings.api_keys, settings.tenants_file, admin_keys))
    known, trace = {*BY_PATH, *gets, *ROLLOUT_ROUTES}, tracing.record if tracing else None
    app.add_middleware(Follow, routes.http_metrics, known, settings, routes.quotas, trace)
    if settings.cors:
        app.add_middleware(CORSMiddleware, expose_headers=["x-request-id"], **settings.cors)
    if settings.root_path:
        app.add_middleware(UnderPrefix, settings.root_path)
    return app


_AS_IDS = "return_tokens_as_token_ids"


class GatewayRoutes:
    def __init__(self, client: EngineClient, metrics_url: str | None, settings: GatewaySettings) -> None:
        self.draining = False  # new requests are refused, and /health says so
        self._settings = settings
        self.http_metrics, self.quotas = HttpMetrics(), Quotas()
        self.stored = StoredRoutes(ResponseStore(settings.store_bytes, settings.store_seconds))
        self.served = Models(client)
        self._metrics_url = metrics_url
        self._loading_adapter = asyncio.Lock()
        self._started = int(time.time())
        self.open_requests = 0

    async def post(self, kind: type[HttpDialect[Any]], request: Request) -> Response:
        access: Access = request.scope["access"]
        if access.tenant and access.tenant.named:
            access.charge = self.quotas.admit(access.tenant)
        if kind.changes_models:
            _check_operator(request)
        body, heavy = await read_body(request)
        if self.draining:
            raise shutting_down()
        if not isinstance(name := body.get("model"), str | None):
            raise InvalidRequest("model", "must be a string")
        served = await self.served.find(name, _allowed(request))
        access.model = name = served.listed_as(name)
        if self._settings.tokens_as_ids and issubclass(kind, Generation) and body.get(_AS_IDS) is None:
            body[_AS_IDS] = True
        dialect = await aside(heavy or kind.refers_back(body), kind.open, body, name, self.stored.history(request))
        access.request = dialect.request
        if isinstance(dialect.request, schema.QueuedRequest):
            if name not in served.names:
                dialect.request.lora_name, dialect.names = name, dialect.names | {"lora_name": "model"}
            self._complete(dialect.request, served, request.scope)
        if isinstance(dialect.request, schema.AdapterRequest) and dialect.request.lora_path is not None:
            return WhileConnected(partial(self._load_adapter, served, dialect))
        return WhileConnected(partial(self._respond, served.client, dialect))

    def _complete(self, request: schema.QueuedRequest, served: Served, scope: Scope) -> None:
        """Adds what the gateway knows of the caller."""
        access: Access = scope["access"]
        if request.priority and served.description["settings"].get("scheduling_policy") != "priority":
            raise InvalidRequest("priority", "needs a server that was started with --scheduling-policy priority")
        request.progress_seconds = self._settings.keep_alive_seconds
        if access.tenant:
            request.tenant, request.tenant_weight = access.tenant.name, access.tenant.weight
            if not self._settings.share_prefix_cache:
                request.cache_salt = salt_for(scope["key_digest"], request.cache_salt)
            if access.charge and access.tenant.tokens_per_minute and not isinstance(request, schema.RenderRequest):
                self.quotas.check_tokens(access.tenant)  # others may have been charged while its body was read
                access.charge.settle(estimate_tokens(request))

    async def models(self, request: Request) -> Response:
        models = await self.served.read()
        cards = [self._card(served, name) for served in models for name in served.names_for(_allowed(request))]
        return JSONResponse({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        served = await self.served.find(name := request.path_params["name"], _allowed(request))
        return JSONResponse(self._card(served, served.listed_as(name)))

    async def check_health(self) -> None:
        """Raises RequestError unless some model serves."""
        if self.draining:
            raise shutting_down()
        if not any(served.description["ready"] for served in await self.served.read()):
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine is not ready")
        if self._metrics_url:
            await _check_listening(self._metrics_url)  # Triton opens gRPC first, and this port last

    async def health(self, _: Request) -> Response:
        await self.check_health()
        return JSONResponse({"status": "healthy"})

    async def live(self, _: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def version(self, _: Request) -> Response:
        return JSONResponse({"version": __version__})

    async def load(self, _: Request) -> Response:
        """Under vLLM's name, and under the one that vllm-router reads."""
        return JSONResponse({"server_load": self.open_requests, "load": self.open_requests})

    async def metrics(self, request: Request) -> Response:
        _check_operator(request)
        text = generate_latest(self.http_metrics.registry)
        with suppress(RequestError):  # the gateway's own counts matter most while the engine is down
            relayed = await _relay(self._metrics_url) if self._metrics_url else b""
            models = [(served.names[0], await served.instances()) for served in await self.served.read()]
            text = exposition(models, relayed) + text
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _load_adapter(
        self, served: Served, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with self._loading_adapter:  # one at a time, so that two cannot take the same name
            await self.served.check_free(dialect.request.lora_name, served)
            await self._respond(served.client, dialect, scope, receive, send)

    async def _respond(
        self, client: EngineClient, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.open_requests += 1
        try:
            await Relay(dialect, scope, receive, send).run(client, self.served, self._settings.keep_alive_seconds)
        finally:
            self.open_requests -= 1

    def _card(self, served: Served, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "halimede"}
        base = name in served.names
        card |= {"root": served.description["model"] if base else served.adapters[name]}
        return card | {
            "parent": None if base else served.names[0],
            "max_model_len": served.description["max_model_len"],
        }


def _allowed(request: Request) -> tuple[str, ...] | None:
    tenant = request.scope["access"].tenant
    return tenant.models if tenant else None


def _check_operator(request: Request) -> None:
    if (tenant := request.scope["access"].tenant) and not tenant.operates:
        raise HTTPException(403, "this route needs the key of a tenant that has admin: true")


def _tracing(endpoint: str) -> "Tracing":
    from halimede.serving.gateway.tracing import Tracing  # slow to import

    return Tracing(endpoint)


async def _expire(store: ResponseStore) -> None:
    while True:
        await asyncio.sleep(_EXPIRY_SECONDS)
        store.expire()


async def _check_listening(url: str) -> None:
    address = httpx.URL(url)
    try:
        _, connection = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), ANSWER_SECONDS)
    except (OSError, asyncio.TimeoutError):
        raise RequestError(ErrorKind.UNAVAILABLE, f"Triton's port {address.port} is not open") from None
    connection.close()


async def _relay(url: str) -> bytes:
    try:
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=ANSWER_SECONDS) as client:  # plain HTTP
            return (await client.get(url)).raise_for_status().content
    except httpx.HTTPError as error:
        raise RequestError(ErrorKind.UNAVAILABLE, f"Triton's metrics do not answer: {error}") from None
