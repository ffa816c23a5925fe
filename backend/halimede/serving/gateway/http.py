"""The gateway's HTTP manners: statuses, API keys, the body limit, and noticing that a client has left."""

import asyncio
import hmac
import traceback
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from loguru import logger
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.large_json import HEAVY_BYTES
from halimede.serving.dialects.routes import Kind, dialect_for
from halimede.serving.gateway.models import UnknownModel
from halimede.serving.gateway.tenants import Tenants, digest_of

T = TypeVar("T")

MAX_BODY_BYTES = 32 * 2**20
OPEN_ROUTES = ("/health", "/live", "/ping")

_STATUS = {
    ErrorKind.INVALID: 400,
    ErrorKind.OVERLOADED: 429,
    ErrorKind.INTERNAL: 500,
    ErrorKind.CANCELLED: 503,
    ErrorKind.UNAVAILABLE: 503,
    ErrorKind.DEADLINE: 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}


class Refusal(JSONResponse):
    reason = ""  # for the log, so it quotes nothing that the caller sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "access" in scope:
            scope["access"].reason = self.reason
        await super().__call__(scope, receive, send)


def refusal(dialect: Kind, status: int, message: str, code: str | None = None, param: str | None = None) -> Refusal:
    response = Refusal(dialect.error(status, message, code, param), status, _HEADERS.get(status))
    about = param if status in (400, 404, 500) else message
    response.reason = (code or HTTPStatus(status).name.lower()) + (f": {about:.200}" if about else "")
    return response


def failure(dialect: Kind, error: Exception) -> Refusal:
    if isinstance(error, RequestError):
        message = f"{error.field}: {error.message}" if error.field else error.message
        code = "context_length_exceeded" if error.overflows else error.kind.value
        return refusal(dialect, _STATUS[error.kind], message, code, error.field)
    if isinstance(error, UnknownModel):
        return refusal(dialect, 404, str(error), "model_not_found", "model")
    if isinstance(error, HTTPException):
        response = refusal(
            dialect, error.status_code, error.detail, "rate_limit_exceeded" if error.status_code == 429 else None
        )
        response.headers.update(error.headers or {})
        return response
    return refusal(dialect, 500, f"the gateway failed with {type(error).__name__}", ErrorKind.INTERNAL.value)


def route_of(scope: Scope) -> str:
    return scope.get("path", "").removeprefix(scope.get("root_path", ""))


def dialect_at(scope: Scope) -> Kind:
    return dialect_for(route_of(scope))


async def read_body(request: Request, optional: bool = False) -> tuple[dict[str, Any], bool]:
    """The JSON object, and whether it is heavy."""
    too_large = HTTPException(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if optional and not body:
        return {}, False
    heavy = len(body) > HEAVY_BYTES
    return await aside(heavy, schema.read_object, bytes(body), "body"), heavy


async def aside(heavy: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Heavy work goes to a thread, so that the loop keeps serving the other clients."""
    return await asyncio.to_thread(work, *arguments) if heavy else work(*arguments)


class RequireKey:
    """Lets nothing but OPEN_ROUTES through without one of the keys."""

    def __init__(self, app: ASGIApp, tenants: Tenants) -> None:
        self._app, self._tenants = app, tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and route_of(scope) not in OPEN_ROUTES:
            dialect, headers = dialect_at(scope), dict(scope["headers"])
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            keys = [key] * (scheme.lower() == b"bearer") + [headers.get((dialect.key_header or "").encode(), b"")]
            valid = [(digest, tenant) for digest in map(digest_of, keys) if (tenant := self._tenants.find(digest))]
            if not valid:
                message = "the Authorization header must be `Bearer` and a valid API key"
                message += f", or {dialect.key_header} must be one" if dialect.key_header else ""
                return await refusal(dialect, 401, message, "invalid_api_key")(scope, receive, send)
            scope["key_digest"], scope["access"].tenant = valid[0]
        await self._app(scope, receive, send)


def salt_for(key_digest: bytes, given: str | None) -> str:
    """The cache_salt that keeps one key's prompts from all others. It is the same on every server."""
    return hmac.new(key_digest, (given or "").encode(errors="surrogatepass"), "sha256").hexdigest()


class UnderPrefix:
    """Serves each route with or without `--root-path` before it. uvicorn's own option takes it only without."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "root_path": self._prefix}, receive, send)


class CatchFailures:
    """Answers an unexpected exception and logs its place. uvicorn would log its text, which may quote a prompt."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            logger.error("A request failed in the gateway: {}\n{}", type(error).__name__, stack)
            if not begun:  # else uvicorn drops the connection, since the response is unfinished
                await failure(dialect_at(scope), error)(scope, receive, send)


class WhileConnected(Response):
    """A response that a coroutine writes. The coroutine is cancelled if the client leaves, even before any output."""

    def __init__(self, write: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the disconnection.
        tasks = [asyncio.ensure_future(self._write(scope, receive, send)), asyncio.ensure_future(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            outcome, _ = await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise outcome
