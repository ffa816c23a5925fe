"""Passes one request to the engine, and its responses to the client."""

import json
import time
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from halimede.protocol import schema
from halimede.protocol.errors import RequestError
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.dialects.http import HttpDialect
from halimede.serving.gateway.access import CLIENT_LEFT, Access
from halimede.serving.gateway.http import aside, failure
from halimede.serving.gateway.models import EngineClient, Models

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Relay:
    """The status waits until the engine has taken the request, so one that is refused gets its own and no events."""

    def __init__(self, dialect: HttpDialect[Any], scope: Scope, receive: Receive, send: Send) -> None:
        self._dialect, self._scope, self._receive, self._send = dialect, scope, receive, send
        self._access: Access = scope["access"]
        self._begun = False

    async def run(self, client: EngineClient, models: Models, keep_alive_seconds: float) -> None:
        dialect, access = self._dialect, self._access
        access.sent_at = written_at = time.monotonic()
        try:
            async with aclosing(client.call(dialect.request, access.caller)) as responses:
                async for response in responses:
                    access.note(response, now := time.monotonic())
                    if "waiting" in response:
                        if response["waiting"] and dialect.streams:
                            await self._write(dialect.keep_alive())
                        continue
                    body = await aside(schema.count_values(response) > HEAVY_VALUES, dialect.write, response)
                    if dialect.changes_models:
                        await models.refresh()
                    if not dialect.streams:
                        return await Response(body, media_type="application/json")(
                            self._scope, self._receive, self._send
                        )
                    access.first_at = access.first_at or now
                    if body or response["final"] or now - written_at >= keep_alive_seconds:
                        written_at = now
                        await self._write(body or dialect.keep_alive(), 200 if response["final"] else None)
        except RequestError as error:
            refusal = failure(type(dialect), error.renamed(dialect.names))
            if not (self._begun or dialect.streams_refusal(error, Headers(scope=self._scope))):
                return await refusal(self._scope, self._receive, self._send)
            access.reason = refusal.reason
            await self._write(dialect.last_events(json.loads(bytes(refusal.body))), refusal.status_code)

    async def _write(self, events: bytes, outcome: int | None = None) -> None:
        """An `outcome` ends the stream, and is the status that is logged."""
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._access.status = outcome or CLIENT_LEFT
        await self._send({"type": "http.response.body", "body": events, "more_body": outcome is None})
