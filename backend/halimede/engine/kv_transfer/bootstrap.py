"""How a decoder and a prefiller agree on a transfer, over HTTP on the prefiller's bootstrap port. No KV goes this way.

The decoder claims a lease by its key, reads the pages through Mooncake, and releases the lease. The answer to that says
whether the lease still stood. If it did not, the pages may have changed while they were read, and are thrown away.
"""

import asyncio
import secrets
import socket
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp
import msgspec
from aiohttp import web
from pydantic import BaseModel

from halimede.config.kv_transfer import TransferSettings
from halimede.protocol.facts import differences

_POLL_SECONDS = 1.0  # that a claim waits for its lease, before it answers and is made again
_REMEMBERED = 1 << 17  # requests, so that a claim can tell one that has ended from one that has not come


class TransferFailed(Exception):
    """The pages cannot be had. The text says why."""


class Mismatch(TransferFailed):
    """No pages of that server will ever do."""


class LeaseOffer(BaseModel):
    """The answer to a claim."""

    state: Literal["held", "pending", "dropped", "unknown"]
    facts: dict[str, str]  # that must be the same on both servers
    steps: int = 0  # it grows for as long as the prefiller works
    token: bytes = b""  # of the lease
    position: int = 0  # from which its pages let the prompt go on
    pages: list[tuple[int, int, list[int]]] = []  # group, place, blocks
    regions: bytes = b""  # where the blocks lie in each rank's memory


@dataclass(eq=False)
class Lease:
    position: int
    pages: list[tuple[int, int, list[int]]]
    regions: bytes
    owner: object
    end: Callable[[bool], None]  # takes whether it expired
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    timer: asyncio.TimerHandle | None = None


class BootstrapServer:
    """The prefiller's side. Everything here runs on one event loop."""

    def __init__(self, settings: TransferSettings, engine_id: str, about: Callable[[], dict[str, Any]]) -> None:
        """`about` gives an offer's facts and steps."""
        self.leases: dict[bytes, Lease] = {}
        self._settings, self._engine_id, self._about = settings, engine_id, about
        self._requests: OrderedDict[bytes, Callable[[], bool] | None] = OrderedDict()  # whether open; None if unwanted
        self._waiters: dict[bytes, set[asyncio.Event]] = {}

    async def start(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=4096)
        app.add_routes([web.get("/query", self._query), web.post("/claim", self._claim)])
        app.add_routes([web.post("/release", self._release)])
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=4096).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    def remember(self, key: bytes, is_open: Callable[[], bool] | None) -> None:
        if self._requests.get(key, True) is not None:
            self._requests[key] = is_open
        if len(self._requests) > _REMEMBERED:
            self._requests.popitem(last=False)

    def offer(self, key: bytes, lease: Lease) -> None:
        if self._requests.get(key, True) is None:  # its decoder has left, or had the pages already
            del self._requests[key]
            return lease.end(False)
        self._end(key)
        self.leases[key] = lease
        self._renew(key)
        for waiter in self._waiters.get(key, ()):
            waiter.set()

    def revoke(self, owner: object) -> None:
        for key in [key for key, lease in self.leases.items() if lease.owner is owner]:
            self._end(key)

    def _renew(self, key: bytes) -> None:
        if timer := self.leases[key].timer:
            timer.cancel()
        self.leases[key].timer = asyncio.get_running_loop().call_later(self._settings.lease, self._end, key, True)

    def _end(self, key: bytes, expired: bool = False) -> None:
        if (lease := self.leases.pop(key, None)) and lease.timer:
            lease.timer.cancel()
            lease.end(expired)

    def _state(self, key: bytes) -> str:
        if key in self.leases:
            return "held"
        is_open = self._requests.get(key)
        return "unknown" if is_open is None else "pending" if is_open() else "dropped"

    async def _query(self, _: web.Request) -> web.Response:
        """All replicas draw on one queue, so a router sees them as one."""
        return web.json_response({"0": {"engine_id": self._engine_id}})

    async def _claim(self, request: web.Request) -> web.Response:
        key = await request.read()
        if (state := self._state(key)) == "pending" or (state == "unknown" and "early" in request.query):
            self._waiters.setdefault(key, set()).add(waiter := asyncio.Event())
            try:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(waiter.wait(), min(_POLL_SECONDS, self._settings.timeout / 2))
            finally:
                self._waiters[key].remove(waiter)
                if not self._waiters[key]:
                    del self._waiters[key]
        if (state := self._state(key)) == "dropped":  # it may just have ended, with its lease on the way to this loop
            await asyncio.sleep(0)
            state = self._state(key)
        offer = {"state": state, **self._about()}
        if lease := self.leases.get(key):
            self._renew(key)
            offer |= {"token": lease.token, "position": lease.position, "pages": lease.pages, "regions": lease.regions}
        return web.Response(body=msgspec.msgpack.encode(offer))

    async def _release(self, request: web.Request) -> web.Response:
        body = await request.read()
        key, token = body[:32], body[32:]
        if (lease := self.leases.get(key)) is None and self._state(key) != "dropped":
            self.remember(key, None)
        self._end(key)
        return web.Response(body=b"held" if lease and lease.token == token else b"gone")


class BootstrapClient:
    """The decoder's side. Make it on its event loop."""

    def __init__(self, settings: TransferSettings, facts: dict[str, str]) -> None:
        self._settings, self._facts = settings, facts
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=settings.timeout + _POLL_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._session.close()

    async def claim(self, source: tuple[str, int], key: bytes, ordered: bool, wanted: Callable[[], bool]) -> LeaseOffer:
        """Wait for the prefiller's lease. Unless the two requests are `ordered`, the prefiller's may not have come."""
        steps, since = None, time.monotonic()
        while wanted():
            data = await self._post(source, "/claim" if ordered else "/claim?early", key)
            try:
                offer = LeaseOffer.model_validate(msgspec.msgpack.decode(data))
            except (msgspec.DecodeError, ValueError, TypeError):
                raise TransferFailed("its answer is not that of a Halimede prefiller") from None
            if not offer.facts:
                raise TransferFailed("it is still loading")
            self._compare(offer.facts)
            if offer.state == "held":
                return offer
            if offer.state == "pending" and offer.steps != steps:
                steps, since = offer.steps, time.monotonic()
            waited = time.monotonic() - since
            if offer.state == "pending" and waited > self._settings.lease:
                raise TransferFailed(f"it has made no step for {waited:.0f} s")
            if offer.state == "dropped":
                raise TransferFailed("it has dropped the blocks")
            if offer.state == "unknown" and (ordered or waited > self._settings.timeout):
                raise TransferFailed("it knows no request with this transfer_id, prompt, cache_salt and adapter")
        raise TransferFailed("the request has ended")

    async def release(self, source: tuple[str, int], key: bytes, token: bytes = b"") -> bool:
        """Whether the lease with this token stood until now."""
        return await self._post(source, "/release", key + token) == b"held"

    def _compare(self, theirs: dict[str, str]) -> None:
        if lines := differences(self._facts, theirs, "here", "there"):
            more = f", and {len(lines) - 3} more differences" * (len(lines) > 3)
            raise Mismatch("; ".join(lines[:3]) + more)

    async def _post(self, source: tuple[str, int], path: str, body: bytes) -> bytes:
        host = f"[{source[0]}]" if ":" in source[0] else source[0]
        try:
            async with self._session.post(
                f"http://{host}:{source[1]}{path}", data=body, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise TransferFailed("its answer is not that of a Halimede prefiller")
                return await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError):
            raise TransferFailed("it does not answer") from None
