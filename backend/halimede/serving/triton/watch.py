"""A thread that tells the launcher how the backend is, and sets a limit on the drain when the model is to end.

Triton calls finalize only after the last request has ended, which is too late to limit anything.
"""

import math
import os
import threading
import time
from typing import NamedTuple

import psutil
import triton_python_backend_utils as pb

from halimede.llm.service import Service
from halimede.protocol import schema, wire
from halimede.protocol.errors import ErrorKind
from halimede.serving.triton.link import ABORT, DRAIN, REPORT_SECONDS, LauncherLink
from halimede.serving.triton.responder import Responder
from halimede.serving.triton.tensors import strings

_DRAINING_SECONDS = 0.1  # between reports, so that the server ends soon after its last request


class ModelName(NamedTuple):
    """This model, as a caller names it."""

    name: str
    version: int
    batched: bool

    def refused(self) -> bool:
        """Whether Triton turns calls away. pb.is_model_ready would say, but in 2.51 it crashes a server that stops."""
        call = strings([wire.encode_request(schema.DescribeRequest(memory=False))]).reshape([1] * (1 + self.batched))
        request = pb.InferenceRequest(
            model_name=self.name,
            model_version=self.version,
            inputs=[pb.Tensor(schema.INPUT_NAME, call)],
            requested_output_names=[schema.OUTPUT_NAME],
        )
        try:
            errors = [each.error().message() for each in request.exec(decoupled=True) if each.has_error()]
        except pb.TritonModelException as error:
            errors = [str(error)]
        return any(wire.decode_error(text).kind is ErrorKind.UNAVAILABLE for text in errors)


class Watch:
    def __init__(self, service: Service, responder: Responder, link: LauncherLink, itself: ModelName) -> None:
        self._service, self._responder, self._link, self._itself = service, responder, link, itself
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="halimede-triton-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        responder = self._responder
        unloadable = any(word.startswith("--model-control-mode") for word in psutil.Process(os.getppid()).cmdline())
        while True:
            engine, orders = self._service.engine, self._link.orders()
            limits_unload = unloadable and engine.config.shutdown_timeout is not None
            if draining := DRAIN in orders:
                self._service.drain()
            if engine.dead:  # it restarts its ranks by itself, but not a thread or a device of this process
                self._link.report({"broken": "The engine cannot recover"})
            elif responder.healthy:
                held = 0 if ABORT in orders else engine.held_for_others
                self._link.report({"open": len(responder) + held, "draining": draining})
            if ABORT in orders:
                responder.deadline = 0
            elif limits_unload and len(responder) and self._itself.refused():
                responder.deadline = min(responder.deadline, time.monotonic() + engine.config.drain_seconds)
            else:
                responder.deadline = math.inf
            if self._closed.wait(_DRAINING_SECONDS if draining else REPORT_SECONDS):
                return
