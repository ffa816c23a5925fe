"""The gateway's client for an engine in the same process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from halimede.engine.engine import Engine
from halimede.llm.service import Service
from halimede.protocol import schema
from halimede.protocol.caller import NOBODY, Caller
from halimede.protocol.large_json import HEAVY_VALUES
from halimede.serving.gateway.models import EngineClient


class LocalClient:
    fixed = True

    def __init__(self, engine: Engine) -> None:
        self.service = Service(engine)

    async def models(self) -> dict[str, EngineClient]:
        return {"": self}

    async def call(self, request: schema.AnyRequest, caller: Caller = NOBODY) -> AsyncGenerator[schema.Response, None]:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and the engine must not hear of it
                loop.call_soon_threadsafe(woken.set)

        stream = self.service.open(request, wake, caller.request_id)
        try:
            while True:
                await woken.wait()
                woken.clear()
                if response := await asyncio.to_thread(stream.read) if stream.backlog > HEAVY_VALUES else stream.read():
                    yield response
                    if response["final"]:
                        return
        finally:
            stream.cancel()

    async def close(self) -> None:
        """The service is its maker's to close."""
