"""A server's engine. It can be replaced by one with other weights or settings, while requests come and go."""

import os
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.engine.engine import Engine
from halimede.llm.assemble import start_engine
from halimede.llm.frontend import Frontend
from halimede.llm.metrics import Totals
from halimede.llm.rollouts.remote import check_key
from halimede.llm.stream import RequestStream
from halimede.processing.pooling import tasks_of
from halimede.protocol import schema
from halimede.protocol.errors import ErrorKind, InvalidRequest, LoadError, RequestError

_DRAIN_POLL_SECONDS = 0.05


class Service:
    """It owns its engines. Any thread may call it."""

    def __init__(self, engine: Engine, instance: tuple[int, int] = (0, 1)) -> None:
        self.totals, self._instance = Totals(), instance
        self._frontend = Frontend(engine, instance, self.totals)
        self._retiring: list[Frontend] = []
        self._streams: WeakSet[RequestStream] = WeakSet()  # of the current version
        self._lock, self._upgrading = threading.Lock(), threading.Lock()
        self._closed = False

    @property
    def engine(self) -> Engine:
        """The one that new requests go to."""
        return self._frontend.engine

    @property
    def draining(self) -> bool:
        return self._frontend.draining

    def drain(self) -> None:
        """Refuses new requests. Those that wait for a paused engine could wait for ever, so they end now."""
        self._frontend.draining = True
        if self.engine.control.halted:
            self.engine.control.abort_all()

    def open(self, request: schema.AnyRequest, wake: Callable[[], None], request_id: str = "") -> RequestStream:
        """As `Frontend.open`."""
        if isinstance(request, schema.UpgradeRequest):
            stream = RequestStream(self.engine, wake, self.totals)
            threading.Thread(target=self._answer, args=(request, stream), name="halimede-upgrade", daemon=True).start()
            return stream
        with self._lock:
            frontend = self._frontend
            if isinstance(request, schema.CancelRequest):
                frontend = next((old for old in self._retiring if old.has_call(request.call_id)), frontend)
            self._streams.add(stream := frontend.open(request, wake, request_id))
        return stream

    def close(self, drain_seconds: float = 0) -> None:
        with self._lock:
            self._closed, frontends = True, [self._frontend, *self._retiring]
        for frontend in frontends:
            _close(frontend, drain_seconds)

    def _answer(self, request: schema.UpgradeRequest, stream: RequestStream) -> None:
        from halimede.kernels.memory import return_memory  # Triton imports this file twice, and once needs no torch

        try:
            wanted = os.environ.get(schema.LAUNCHER_KEY_VARIABLE) or os.urandom(16).hex()
            check_key(request, wanted, "an upgrade is asked for with `halimede upgrade`")
            with self._upgrading:
                old, streams = self._switch(EngineConfig(**request.settings))
        except LoadError as error:
            return stream.fail(InvalidRequest("settings", str(error)))
        except RequestError as error:
            return stream.fail(error)
        except Exception as error:
            logger.exception("The new version did not load")
            return stream.fail(RequestError(ErrorKind.INTERNAL, f"{type(error).__name__}: {error!s:.300}"))
        stream.answer({"final": True})
        while any(each.open for each in streams) and not self._closed:
            time.sleep(_DRAIN_POLL_SECONDS)
        _close(old)
        with self._lock:
            self._retiring.remove(old)
        del old, stream
        return_memory()
        logger.info("The old version has ended its last request, and is unloaded")

    def _switch(self, config: EngineConfig) -> tuple[Frontend, WeakSet[RequestStream]]:
        """Gives the old version, and its requests."""
        old = self._frontend
        self._check_running(old)
        engine = start_engine(config)
        try:
            new = Frontend(engine, self._instance, self.totals)
            if (tasks := tasks_of(engine.checkpoint.pooling)) != tasks_of(old.engine.checkpoint.pooling):
                raise LoadError(f"the new model is to {tasks[0]}, and a server keeps its task")
            new.adapters.take_over(old.adapters)
            with self._lock:
                self._check_running(old)
                streams, self._streams, self._frontend = self._streams, WeakSet(), new
                self._retiring.append(old)
        except BaseException:
            engine.close()
            raise
        return old, streams

    def _check_running(self, frontend: Frontend) -> None:
        if self._closed or frontend.draining:
            raise LoadError("the server is shutting down")
        if frontend.engine.control.halted:
            raise LoadError("the server is paused or asleep, so its requests could not end")


def _close(frontend: Frontend, drain_seconds: float = 0) -> None:
    frontend.close()
    frontend.engine.close(drain_seconds)
