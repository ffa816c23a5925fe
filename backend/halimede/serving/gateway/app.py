"""The gateway's routes."""

import asyncio
import time
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from halimede.protocol import form
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.large_json import HEAVY_VALUES, dumps
from halimede.serving import readings
from halimede.serving.gateway import requests
from halimede.serving.gateway.http import (
    CatchFailures,
    RequireKey,
    UnknownModel,
    WhileConnected,
    aside,
    failure,
    read_body,
)
from halimede.serving.gateway.replies import ChatWriter, CompletionWriter, Writer

_ANSWER_SECONDS = 10.0  # for health and metrics
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Backend(Protocol):
    """`AsyncClient` for Triton, or `LocalBackend`. Closing a call's generator cancels its work."""

    def call(self, call: form.Call) -> AsyncGenerator[form.Reply, None]: ...

    async def close(self) -> None: ...


def create_app(backend: Backend, api_keys: Sequence[str] = (), metrics_url: str | None = None) -> FastAPI:
    """The back end need not be up yet, and may restart. /metrics relays `metrics_url`, if there is one."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await backend.close()

    async def on_error(_: Request, error: Exception) -> Response:
        return failure(error)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    routes = _Routes(backend, metrics_url)
    for prefix in ("/v1", ""):
        app.add_route(f"{prefix}/chat/completions", routes.chat, ["POST"])
        app.add_route(f"{prefix}/models", routes.models)
    app.add_route("/v1/models/{name:path}", routes.model)
    app.add_route("/v1/completions", routes.completions, ["POST"])
    app.add_route("/tokenize", routes.tokenize, ["POST"])
    app.add_route("/detokenize", routes.detokenize, ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.metrics)
    for kind in (RequestError, UnknownModel, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(CatchFailures)
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)
    return app


class _Routes:
    def __init__(self, backend: Backend, metrics_url: str | None) -> None:
        self._backend = backend
        self._metrics_url = metrics_url
        self._started = int(time.time())
        self._known: form.Description | None = None

    async def chat(self, request: Request) -> Response:
        body, model = await self._read(request)
        order = await aside(request.state.heavy, requests.read_chat, body)
        return WhileConnected(partial(self._generate, ChatWriter(order, model)))

    async def completions(self, request: Request) -> Response:
        body, model = await self._read(request)
        order = await aside(request.state.heavy, requests.read_completion, body)
        return WhileConnected(partial(self._generate, CompletionWriter(order, model)))

    async def tokenize(self, request: Request) -> Response:
        body, _ = await self._read(request)
        reply = await self._ask(requests.read_tokenize(body))
        (ids,), pieces = reply["token_ids"], reply["pieces"][0] if "pieces" in reply else None
        answer = {"count": len(ids), "max_model_len": reply["max_model_len"], "tokens": ids, "token_strs": pieces}
        return Response(await aside(len(ids) > HEAVY_VALUES, dumps, answer), media_type="application/json")

    async def detokenize(self, request: Request) -> Response:
        body, _ = await self._read(request)
        try:
            return JSONResponse({"prompt": (await self._ask(requests.read_detokenize(body)))["text"]})
        except InvalidRequest as error:
            raise requests.rename(error, {"token_ids": "tokens"}) from None

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(await self._describe())]})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card(await self._served(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        if not (await self._describe())["ready"]:
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine is not ready")
        return JSONResponse({"status": "healthy"})

    async def metrics(self, _: Request) -> Response:
        if self._metrics_url:
            text = await asyncio.to_thread(_fetch, self._metrics_url)
        else:
            text = _exposition(await self._describe()).encode()
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _generate(self, writer: Writer, scope: Scope, receive: Receive, send: Send) -> None:
        """The status waits for the first reply, so a refused request gets its own and no events."""
        order, begun = writer.order, False
        try:
            async with aclosing(self._backend.call(order.call)) as replies:
                async for reply in replies:
                    write = writer.events if order.call.stream else writer.whole
                    body = await aside(form.reply_values(reply) > HEAVY_VALUES, write, reply)
                    if not order.call.stream:
                        return await Response(body, media_type="application/json")(scope, receive, send)
                    if not begun:
                        begun = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await send({"type": "http.response.body", "body": body, "more_body": not reply["final"]})
        except RequestError as error:
            response = failure(requests.rename(error, order.renamed) if isinstance(error, InvalidRequest) else error)
            if not begun:
                return await response(scope, receive, send)
            await send({"type": "http.response.body", "body": b"data: %b\n\ndata: [DONE]\n\n" % bytes(response.body)})

    async def _read(self, request: Request) -> tuple[dict[str, Any], str]:
        body = await read_body(request)
        if not isinstance(name := body.get("model"), str | None):
            raise InvalidRequest("model", "must be a string")
        return body, (await self._served(name))["name"]

    async def _served(self, name: str | None) -> form.Description:
        def accepts(known: form.Description) -> bool:
            return not name or not known["exact_name"] or name == known["name"]

        if self._known and accepts(self._known):
            return self._known
        if not accepts(known := await self._describe()):
            raise UnknownModel(f"the model {name!r:.200} does not exist; this server has {known['name']!r}")
        return known

    async def _describe(self) -> form.Description:
        try:
            reply = await asyncio.wait_for(self._ask(form.Describe(memory=False)), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise RequestError(ErrorKind.UNAVAILABLE, "the engine does not answer") from None
        self._known = reply["description"]
        return self._known

    async def _ask(self, call: form.Call) -> form.Reply:
        async with aclosing(self._backend.call(call)) as replies:
            return await anext(replies)

    def _card(self, known: form.Description) -> dict[str, Any]:
        card = {"id": known["name"], "object": "model", "created": self._started, "owned_by": "halimede"}
        return card | {"root": known["model"], "max_model_len": known["max_model_len"]}


def _fetch(url: str) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=_ANSWER_SECONDS) as response:
            return response.read()
    except OSError as error:
        raise RequestError(ErrorKind.UNAVAILABLE, f"Triton's metrics do not answer: {error}") from None


def _exposition(known: form.Description) -> str:
    values = readings.from_stats(known["stats"], known["ready"])
    families = [(key, name, "gauge", text) for key, (name, text) in readings.GAUGES.items()]
    families += [(key, f"{key}_total", "counter", text) for key, text in readings.COUNTERS.items()]
    return "".join(
        f"# HELP halimede_{name} {text}\n# TYPE halimede_{name} {kind}\nhalimede_{name} {values[key]}\n"
        for key, name, kind, text in families
        if key in values
    )
