"""The three ways to serve. In each, the gateway runs on a thread, and the main thread takes signals and keeps watch."""

import asyncio
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, TimeoutError
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI
from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.config.scratch import scratch_folder
from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, LoadError, RequestError
from halimede.serving.gateway.app import create_app
from halimede.serving.gateway.models import EngineClient, Models
from halimede.serving.gateway.server import make_server
from halimede.serving.gateway.settings import GatewaySettings
from halimede.serving.launcher.ports import address, claim
from halimede.serving.launcher.repository import triton_model_name, write_settings
from halimede.serving.launcher.signals import StopSignals
from halimede.serving.launcher.supervisor import TICK_SECONDS, Supervisor
from halimede.serving.launcher.upgrade import Revise, Upgrades

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_LAST_WORDS_SECONDS = 2  # the gateway outlasts the engine's drain, so that its clients hear why their requests failed


class TritonPorts(NamedTuple):
    host: str
    grpc: int | None
    http: int | None
    metrics: int | None


def serve_through_triton(
    front: GatewaySettings,
    config: EngineConfig,
    ports: TritonPorts,
    flags: Sequence[str],
    tensorrt_llm: str | None,
    revise: Revise,
) -> None:
    from halimede.serving.client import AsyncClient

    with ExitStack() as held:
        gateway = _Gateway(held, front, config.shutdown_timeout)
        wanted = {"grpc": (ports.grpc, 8001), "http": (ports.http, 8003), "metrics": (ports.metrics, 8002)}
        port = {  # those that were given come first, so that no default takes one of them
            name: claim(held, ports.host, f"--{name}-port", *wanted[name]).getsockname()[1]
            for name in sorted(wanted, key=lambda name: wanted[name][0] is None)
        }
        flags = [*(f"--{n}-address={ports.host}" for n in port), *(f"--{n}-port={port[n]}" for n in port), *flags]
        folder = held.enter_context(scratch_folder())
        supervisor = Supervisor(config, folder, flags, gateway.stopping, lambda: gateway.signals.overdue, tensorrt_llm)

        local, name = _LOOPBACK.get(ports.host, ports.host), triton_model_name(config)
        grpc, http, metrics = (address(local, port[each]) for each in wanted)
        ready = f"Ready: OpenAI API at {gateway.url}; Triton model {name} at {grpc} (gRPC) and {http} (HTTP)"

        def switch(new: EngineConfig) -> None:
            gateway.switch(new)
            write_settings(new, folder / "models" / name)  # for a restart

        with (
            gateway.running(AsyncClient(grpc, name), f"http://{metrics}/metrics"),
            Upgrades(config, revise, switch).listening(*gateway.address),
        ):
            logger.info("Starting Triton; until the model has loaded, {}/health answers 503", gateway.url)
            supervisor.run(gateway.healthy, lambda: logger.info(ready))


def serve_in_process(front: GatewaySettings, config: EngineConfig, revise: Revise) -> None:
    from halimede.llm.assemble import start_engine
    from halimede.serving.gateway.local import LocalClient

    with ExitStack() as held:
        gateway = _Gateway(held, front, config.shutdown_timeout)
        client = LocalClient(held.enter_context(closing(start_engine(config))))
        service = held.enter_context(closing(client.service))
        with gateway.running(client), Upgrades(config, revise, gateway.switch).listening(*gateway.address):
            gateway.announce(f"Ready: OpenAI API at {gateway.url}")
            while not gateway.stopping():
                if service.engine.dead:
                    raise LoadError("the engine is stuck, and without Triton only a new process can replace it")
                time.sleep(TICK_SECONDS)
            if service.engine.control.halted:
                service.drain()
            gateway.drain(lambda: service.engine.held_for_others > 0)
            service.close()


def serve_gateway_alone(front: GatewaySettings, url: str, model: str | None, timeout: float | None) -> None:
    from halimede.serving.client import AsyncClient

    with ExitStack() as held:
        gateway = _Gateway(held, front, timeout)
        with gateway.running(AsyncClient(url, model)):
            if not gateway.healthy():
                logger.info("Waiting for a model in the Triton at {}; until then, {} answers 503", url, gateway.url)
            gateway.announce(f"Ready: OpenAI API at {gateway.url}, in front of Triton at {url}")
            while not gateway.stopping():
                time.sleep(TICK_SECONDS)
            gateway.drain()


class _Gateway:
    def __init__(self, held: ExitStack, front: GatewaySettings, shutdown_timeout: float | None) -> None:
        self.signals = StopSignals(shutdown_timeout)
        self._socket: socket.socket = claim(held, front.host, "--port", front.port)
        self._settings = front
        self._app: FastAPI | None = None
        self._server: uvicorn.Server | None = None
        self._ended = threading.Event()
        self.address: tuple[str, int] = self._socket.getsockname()[:2]
        # An engine that is started from here reads these, also within Triton.
        os.environ[schema.LAUNCHER_KEY_VARIABLE] = secrets.token_hex(32)
        if front.admin_key:
            os.environ[schema.ADMIN_KEY_VARIABLE] = front.admin_key
        self.url = f"{'https' if front.tls else 'http'}://{address(front.host, self._socket.getsockname()[1])}"

    def healthy(self) -> bool:
        """What /health would say. It asks the gateway's own loop, since the port may want a client's certificate."""
        if not (self._app and self._server and self._server.started):
            return False
        with suppress(RequestError, TimeoutError, CancelledError, RuntimeError):  # the last, once the loop has closed
            asyncio.run_coroutine_threadsafe(self._app.state.routes.check_health(), self._app.state.loop).result(2)
            return True
        return False

    def switch(self, config: EngineConfig) -> None:
        """Returns once an engine with these settings takes the new requests. Raises RequestError."""
        if not (self._app and self.healthy()):
            raise RequestError(ErrorKind.UNAVAILABLE, "the server is not ready")
        models: Models = self._app.state.routes.served
        settings = config.model_dump(mode="json", exclude_unset=True)
        request = schema.UpgradeRequest(settings=settings, key=os.environ[schema.LAUNCHER_KEY_VARIABLE])

        async def ask() -> None:
            async with aclosing((await models.find(None)).client.call(request)) as replies:
                await anext(replies)
            with suppress(RequestError):
                await models.refresh()

        asyncio.run_coroutine_threadsafe(ask(), self._app.state.loop).result()

    def announce(self, line: str) -> None:
        while not self.stopping():
            if self.healthy():
                logger.info("{}", line)
                return
            time.sleep(TICK_SECONDS)

    def stopping(self) -> bool:
        """Whether the end has been asked for. The gateway then refuses new requests, and still answers probes."""
        if self.signals.received and self._app and not self._app.state.routes.draining:
            self._app.state.routes.draining = True
            logger.info("Stopping once the open requests have ended; a second signal ends them")
        if self._ended.is_set() and not self.signals.received:
            raise LoadError("the gateway stopped")
        return self.signals.received

    def drain(self, busy: Callable[[], bool] = lambda: False) -> None:
        """Waits for the gateway's open requests, and for as long as `busy`."""
        while self._app and (self._app.state.routes.open_requests or busy()) and not self.signals.overdue:
            time.sleep(TICK_SECONDS)

    @contextmanager
    def running(self, backend: EngineClient, metrics_url: str | None = None) -> Iterator[None]:
        self._app = create_app(backend, self._settings, metrics_url)
        server = self._server = make_server(self._app, self._settings.tls)

        def serve() -> None:
            try:
                server.run([self._socket])
            finally:
                self._ended.set()

        self.signals.listen()
        self._socket.listen()
        threading.Thread(target=serve, name="halimede-gateway", daemon=True).start()
        try:
            yield
            server.should_exit = True
            while not (self._ended.wait(TICK_SECONDS) or self.signals.overdue):  # replies may still be on their way
                pass
            self._ended.wait(_LAST_WORDS_SECONDS)
        finally:
            server.should_exit = True
            self._ended.wait(1)
