"""An engine's end of split prefill: it reads a router's words, and runs the bootstrap server and client on a thread."""

import asyncio
import errno
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from loguru import logger

from halimede.config.kv_transfer import USUAL_PORT, TransferSettings
from halimede.engine.kv_transfer.bootstrap import BootstrapClient, BootstrapServer
from halimede.engine.kv_transfer.gate import TransferGate
from halimede.engine.scheduler import Scheduler
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import InvalidRequest, LoadError
from halimede.protocol.request import EngineStats, Transfer
from halimede.protocol.schema import KvTransferParams
from halimede.protocol.step import Executor

_FIELD = "kv_transfer_params"


class Connector:
    def __init__(self, settings: TransferSettings, facts: dict[str, str]) -> None:
        """`facts` name the model. The first replica adds those of its cache."""
        self._settings, self._model_facts, self._facts = settings, facts, dict[str, str]()
        self._engine_id, self._totals = settings.engine_id or str(uuid.uuid4()), list[EngineStats]()
        self._server = BootstrapServer(settings, self._engine_id, self._about)
        listener = _listen(settings) if settings.produces else None
        self._port = listener.getsockname()[1] if listener else None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="halimede-transfer", daemon=True)
        self._thread.start()
        self._wait(self._start(listener))
        for note in settings.notes:
            logger.info("{}", note)
        if listener:
            logger.info("The bootstrap server for KV transfer is at {}:{}", settings.host, self._port)
        logger.warning(
            "Mooncake ({}) listens on every network interface and has no authentication. Whoever can reach this "
            "machine can read and change its KV cache, so keep it on a trusted network",
            settings.protocol,
        )

    def read(self, params: KvTransferParams) -> tuple[Transfer, dict[str, Any] | None]:
        """A request's part, and for a prefiller the `kv_transfer_params` of its reply."""
        if params.do_remote_decode and params.do_remote_prefill:
            raise InvalidRequest(_FIELD, "do_remote_decode and do_remote_prefill cannot both be true")
        if params.do_remote_prefill:
            if not self._settings.consumes:
                raise InvalidRequest(_FIELD, "do_remote_prefill needs a kv_consumer, and this server is a kv_producer")
            if params.transfer_id is None:
                raise InvalidRequest(f"{_FIELD}.transfer_id", "is required; the prefiller must be a Halimede server")
            return Transfer(params.transfer_id, self._source(params), not params.remote_bootstrap_addr), None
        if not self._settings.produces:
            raise InvalidRequest(_FIELD, "do_remote_decode needs a kv_producer, and this server is a kv_consumer")
        transfer = Transfer(params.transfer_id or f"xfer-{secrets.token_hex(16)}")
        reply = {"do_remote_prefill": True, "do_remote_decode": False, "transfer_id": transfer.id}
        where = {"remote_engine_id": self._engine_id, "remote_host": self._settings.host, "remote_port": self._port}
        return transfer, reply | where

    def expect(self, seq: Sequence, is_open: Callable[[], bool]) -> None:
        """A decoder may ask for a prompt's pages before they are computed."""
        if seq.transfer and not seq.transfer.source:
            with suppress(RuntimeError):  # the engine has closed, and has refused the sequence
                self._loop.call_soon_threadsafe(self._server.remember, seq.transfer.key, is_open)

    def gate(self, scheduler: Scheduler, executor: Executor, totals: EngineStats) -> TransferGate:
        gate = TransferGate(self._settings, self._loop, self._server, self._client, scheduler, executor, totals)
        self._facts |= gate.facts | self._model_facts
        if not any(each is totals for each in self._totals):
            self._totals.append(totals)
        return gate

    def drain(self, seconds: float) -> None:
        """Let the decoders collect what is held for them."""
        deadline = time.monotonic() + seconds
        while self._server.leases and time.monotonic() < deadline:
            time.sleep(0.05)

    def close(self) -> None:
        if self._thread.is_alive():
            self._wait(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _source(self, params: KvTransferParams) -> tuple[str, int]:
        host, port = params.remote_host, params.remote_port
        if address := params.remote_bootstrap_addr:
            try:
                parts = urlsplit(address if "//" in address else f"//{address}")
                host, port = parts.hostname, parts.port
            except ValueError:
                host = None
        if not host or not port:
            raise InvalidRequest(_FIELD, "needs remote_bootstrap_addr as http://HOST:PORT, or remote_host and its port")
        if not self._settings.peers.allow(host, port):
            raise InvalidRequest(
                _FIELD, f"the prefiller {host!r:.80}, port {port}, is not in the server's allowed_peers"
            )
        return host, port

    def _about(self) -> dict[str, Any]:
        return {"facts": self._facts.copy(), "steps": sum(totals.steps for totals in self._totals)}

    def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, listener: socket.socket | None) -> None:
        self._client = BootstrapClient(self._settings, self._facts)
        if listener:
            await self._server.start(listener)

    async def _stop(self) -> None:
        if self._port is not None:
            await self._server.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._client.close()
        await self._loop.shutdown_default_executor()


def _listen(settings: TransferSettings) -> socket.socket:
    port = USUAL_PORT if settings.port is None else settings.port
    try:
        return socket.create_server((settings.host, port))
    except OSError as error:
        if settings.port is not None or error.errno != errno.EADDRINUSE:
            raise LoadError(f"kv_transfer_config: cannot listen on {settings.host}:{port}: {error.strerror}") from None
    logger.warning("Port {} is busy, so the bootstrap server takes a free one", port)
    return socket.create_server((settings.host, 0))
