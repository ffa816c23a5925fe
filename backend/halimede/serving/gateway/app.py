"""The gateway's routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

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
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.dialects.http import HttpDialect
from halimede.serving.dialects.routes import BY_PATH
from halimede.serving.gateway.access import CLIENT_LEFT, Access, Follow, HttpMetrics
from halimede.serving.gateway.http import (
    CatchFailures,
    RequireKey,
    UnderPrefix,
    WhileConnected,
    aside,
    dialect_at,
    failure,
    read_body,
    salt_for,
)
from halimede.serving.gateway.models import ANSWER_SECONDS, EngineClient, Models, Served, UnknownModel
from halimede.serving.gateway.settings import GatewaySettings
from halimede.serving.metrics import exposition
from halimede.version import __version__

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def create_app(
    client: EngineClient, settings: GatewaySettings | None = None, metrics_url: str | None = None
) -> FastAPI:
    """The engine need not be up yet, and may restart. /metrics relays `metrics_url` too, if there is one."""
    settings = settings or GatewaySettings()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.loop = asyncio.get_running_loop()
        yield
        await client.close()

    async def on_error(request: Request, error: Exception) -> Response:
        return failure(dialect_at(request.scope), error)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    routes = app.state.routes = GatewayRoutes(client, metrics_url, settings.share_prefix_cache)
    for path, dialect in BY_PATH.items():
        app.add_route(path, partial(routes.post, dialect), ["POST"])
    gets = {"/models": routes.models, "/v1/models": routes.models, "/v1/models/{name:path}": routes.model}
    gets |= {"/health": routes.health, "/live": routes.live, "/version": routes.version, "/metrics": routes.metrics}
    for path, handler in (gets | {"/load": routes.load, "/get_load": routes.load}).items():
        app.add_route(path, handler)
    app.add_route("/ping", routes.health, ["GET", "POST"])
    for kind in (RequestError, UnknownModel, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, on_error)

    app.add_middleware(CatchFailures)  # each wraps those before it
    if settings.api_keys:
        app.add_middleware(RequireKey, keys=settings.api_keys)
    app.add_middleware(Follow, routes.http_metrics, {*BY_PATH, *gets}, settings.unlogged, settings.backend_logs_ids)
    if settings.cors:
        app.add_middleware(CORSMiddleware, expose_headers=["x-request-id"], **settings.cors)
    if settings.root_path:
        app.add_middleware(UnderPrefix, settings.root_path)
    return app


class GatewayRoutes:
    def __init__(self, client: EngineClient, metrics_url: str | None, share_prefix_cache: bool) -> None:
        self.draining = False  # new requests are refused, and /health says so
        self._share_prefix_cache = share_prefix_cache
        self.http_metrics = HttpMetrics()
        self._models = Models(client)
        self._metrics_url = metrics_url
        self._loading_adapter = asyncio.Lock()
        self._started = int(time.time())
        self.open_requests = 0

    async def post(self, kind: type[HttpDialect[Any]], request: Request) -> Response:
        body, heavy = await read_body(request)
        if self.draining:
            raise shutting_down()
        if not isinstance(name := body.get("model"), str | None):
            raise InvalidRequest("model", "must be a string")
        served = await self._models.find(name)
        request.scope["access"].model = name = served.listed_as(name)
        dialect = await aside(heavy, kind, body, name)
        if isinstance(dialect.request, schema.QueuedRequest):
            if name not in served.names:
                dialect.request.lora_name, dialect.names = name, dialect.names | {"lora_name": "model"}
            if dialect.request.priority and served.description["settings"].get("scheduling_policy") != "priority":
                raise InvalidRequest("priority", "needs a server that was started with --scheduling-policy priority")
            if "key_digest" in request.scope and not self._share_prefix_cache:
                dialect.request.cache_salt = salt_for(request.scope["key_digest"], dialect.request.cache_salt)
        if isinstance(dialect.request, schema.AdapterRequest) and dialect.request.lora_path is not None:
            return WhileConnected(partial(self._load_adapter, served, dialect))
        return WhileConnected(partial(self._respond, served.client, dialect))

    async def models(self, _: Request) -> Response:
        models = await self._models.read()
        cards = [self._card(served, name) for served in models for name in (*served.names, *served.adapters)]
        return JSONResponse({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        served = await self._models.find(name := request.path_params["name"])
        return JSONResponse(self._card(served, served.listed_as(name)))

    async def check_health(self) -> None:
        """Raises RequestError unless some model serves."""
        if self.draining:
            raise shutting_down()
        if not any(served.description["ready"] for served in await self._models.read()):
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

    async def metrics(self, _: Request) -> Response:
        relayed = await _relay(self._metrics_url) if self._metrics_url else b""
        models = [(served.names[0], await served.instances()) for served in await self._models.read()]
        text = exposition(models, relayed) + generate_latest(self.http_metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _load_adapter(
        self, served: Served, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        async with self._loading_adapter:  # one at a time, so that two cannot take the same name
            await self._models.check_free(dialect.request.lora_name, served)
            await self._respond(served.client, dialect, scope, receive, send)

    async def _respond(
        self, client: EngineClient, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The status waits for the first response, so a refused request gets its own and no events."""
        access: Access = scope["access"]
        begun = False
        self.open_requests += 1
        try:
            async with aclosing(client.call(dialect.request, access.caller)) as responses:
                async for response in responses:
                    access.usage = response.get("usage")
                    body = await aside(schema.count_values(response) > HEAVY_VALUES, dialect.write, response)
                    if dialect.changes_models:
                        await self._models.refresh()
                    if not dialect.streams:
                        return await Response(body, media_type="application/json")(scope, receive, send)
                    if not begun:
                        begun, access.first_at = True, time.monotonic()
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        access.status = CLIENT_LEFT  # unless the stream reaches its end
                    if response["final"]:
                        access.status = 200
                    await send({"type": "http.response.body", "body": body, "more_body": not response["final"]})
        except RequestError as error:
            refusal = failure(type(dialect), error.renamed(dialect.names))
            if not begun:
                return await refusal(scope, receive, send)
            access.status = refusal.status_code
            await send({"type": "http.response.body", "body": dialect.last_events(json.loads(bytes(refusal.body)))})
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
