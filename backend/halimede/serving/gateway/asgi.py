"""ASGI wrappers: a path prefix, unexpected failures, and noticing that a client has left."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable

from fastapi import Response
from loguru import logger
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halimede.serving.gateway.http import dialect_at, failure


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
