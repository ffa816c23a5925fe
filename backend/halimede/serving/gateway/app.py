"""The gateway's routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Protocol

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.dialects.http import HttpDialect
from halimede.serving.dialects.routes import BY_PATH
from halimede.serving.gateway.http import (
    CatchFailures,
    RequireKey,
    UnknownModel,
    WhileConnected,
    aside,
    dialect_at,
    failure,
    read_body,
)
from halimede.serving.metrics import exposition

_ANSWER_SECONDS = 10.0  # for health and metrics
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class EngineClient(Protocol):
    """`AsyncClient` for Triton, or `LocalBackend`. Closing a call's generator cancels its work."""

    def call(self, call: schema.AnyRequest) -> AsyncGenerator[schema.Response, None]: ...

    async def close(self) -> None: ...


def create_app(client: EngineClient, api_keys: Sequence[str] = (), metrics_url: str | None = None) -> FastAPI:
    """The engine need not be up yet, and may restart. /metrics relays `metrics_url`, if there is one."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await client.close()

    async def on_error(request: Request, error: Exception) -> Response:
        return failure(dialect_at(request.scope), error)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    routes = _Routes(client, metrics_url)
    for path, dialect in BY_PATH.items():
        app.add_route(path, partial(routes.post, dialect), ["POST"])
    app.add_route("/models", routes.models)
    app.add_route("/v1/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.model)
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    for kind in (RequestError, UnknownModel, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(CatchFailures)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)
    return app


class _Routes:
    def __init__(self, client: EngineClient, metrics_url: str | None) -> None:
        self._client = client
        self._metrics_url = metrics_url
        self._started = int(time.time())
        self._known: schema.Description | None = None

    async def post(self, kind: type[HttpDialect[Any]], request: Request) -> Response:
        body, heavy = await read_body(request)
        if not isinstance(name := body.get("model"), str | None):
            raise InvalidRequest("model", "must be a string")
        dialect = await aside(heavy, kind, body, (await self._served(name))["name"])
        return WhileConnected(partial(self._respond, dialect))

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(await self._describe())]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card(await self._served(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        if not (await self._describe())["ready"]:
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine is not ready")
        if self._metrics_url:
            await _check_listening(self._metrics_url)  # Triton opens gRPC first, and this port last
        return JSONResponse({"status": "healthy"})

    async def metrics(self, _: Request) -> Response:
        text = await _relay(self._metrics_url) if self._metrics_url else exposition(await self._describe())
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _respond(self, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits for the first response, so a refused request gets its own and no events."""
        begun = False
        try:
            async with aclosing(self._client.call(dialect.request)) as responses:
                async for response in responses:
                    body = await aside(schema.count_values(response) > HEAVY_VALUES, dialect.write, response)
                    if not dialect.streams:
                        return await Response(body, media_type="application/json")(scope, receive, send)
                    if not begun:
                        begun = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await send({"type": "http.response.body", "body": body, "more_body": not response["final"]})
        except RequestError as error:
            refusal = failure(type(dialect), error.renamed(dialect.names))
            if not begun:
                return await refusal(scope, receive, send)
            await send({"type": "http.response.body", "body": dialect.last_events(json.loads(bytes(refusal.body)))})

    async def _served(self, name: str | None) -> schema.Description:
        def accepts(known: schema.Description) -> bool:
            return not name or not known["exact_name"] or name == known["name"]

        if self._known and accepts(self._known):
            return self._known
        if not accepts(known := await self._describe()):
            raise UnknownModel(f"the model {name!r:.200} does not exist; this server has {known['name']!r}")
        return known

    async def _describe(self) -> schema.Description:
        try:
            reply = await asyncio.wait_for(self._ask(schema.DescribeRequest(memory=False)), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine does not answer") from None
        self._known = reply["description"]
        return self._known

    async def _ask(self, call: schema.AnyRequest) -> schema.Response:
        async with aclosing(self._client.call(call)) as replies:
            return await anext(replies)

    def _card(self, known: schema.Description) -> dict[str, Any]:
        card = {"id": known["name"], "object": "model", "created": self._started, "owned_by": "halimede"}
        return card | {"root": known["model"], "max_model_len": known["max_model_len"]}


async def _check_listening(url: str) -> None:
    address = httpx.URL(url)
    try:
        _, connection = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), _ANSWER_SECONDS)
    except (OSError, asyncio.TimeoutError):
        raise RequestError(ErrorKind.UNAVAILABLE, f"Triton's port {address.port} is not open") from None
    connection.close()


async def _relay(url: str) -> bytes:
    try:
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=_ANSWER_SECONDS) as client:  # plain HTTP
            return (await client.get(url)).raise_for_status().content
    except httpx.HTTPError as error:
        raise RequestError(ErrorKind.UNAVAILABLE, f"Triton's metrics do not answer: {error}") from None
