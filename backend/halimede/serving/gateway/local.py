"""The gateway's back end for an engine in the same process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from halimede.engine.engine import Engine
from halimede.protocol import form
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.service import Service


class LocalBackend:
    """Closing it leaves the engine open."""

    def __init__(self, engine: Engine) -> None:
        self._service = Service(engine)

    async def call(self, call: form.Call) -> AsyncGenerator[form.Reply, None]:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the engine must not hear of it
                loop.call_soon_threadsafe(woken.set)

        exchange = self._service.open(call, wake)
        try:
            while True:
                await woken.wait()
                woken.clear()
                if (
                    reply := await asyncio.to_thread(exchange.read)
                    if exchange.backlog > HEAVY_VALUES
                    else exchange.read()
                ):
                    yield reply
                    if reply["final"]:
                        return
        finally:
            exchange.cancel()

    async def close(self) -> None:
        await asyncio.to_thread(self._service.close)
