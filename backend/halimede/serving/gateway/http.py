"""The gateway's HTTP manners: statuses, the shapes of errors, and the body limit."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from halimede.protocol import validation
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.large_json import HEAVY_BYTES
from halimede.serving.dialects.routes import Kind, dialect_for
from halimede.serving.gateway.models import UnknownModel

T = TypeVar("T")

MAX_BODY_BYTES = 32 * 2**20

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
    return await aside(heavy, validation.read_object, bytes(body), "body"), heavy


async def aside(heavy: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Heavy work goes to a thread, so that the loop keeps serving the other clients."""
    return await asyncio.to_thread(work, *arguments) if heavy else work(*arguments)
