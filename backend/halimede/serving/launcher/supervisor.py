"""Runs tritonserver on one model, restarts it when its backend dies or hangs, and leaves nothing behind."""

import ctypes
import json
import os
import re
import select
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

import psutil
from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from halimede.serving.launcher.repository import write_repository
from halimede.serving.triton import link, programs

SILENCE_SECONDS = 6.5  # without a report, the backend counts as hung
EXIT_SECONDS = 4.0  # after the drain, for the last responses to reach their clients
_CONNECT_SECONDS = 120.0  # for Triton to reach our code; it hangs if the stub dies before that
TICK_SECONDS = 0.25
_FIRST_TRIES = 3
_MOST_GPUS = 16  # Triton ignores the numbers that this machine lacks
_PR_SET_CHILD_SUBREAPER = 36
_NO_DRIVER = re.compile(rb"E.*CudaDriverHelper has not been initialized.*\n")  # Triton's, on any host without CUDA


class _Failure(Exception):
    """The server must be restarted."""


class Supervisor:
    """`folder` is an empty private one.

    `stopping` is asked often. Once it is true, the server ends with its last request, or as soon as `overdue` is true.
    """

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        flags: Sequence[str],
        stopping: Callable[[], bool],
        overdue: Callable[[], bool],
        tensorrt_llm: str | None = None,
    ) -> None:
        server = programs.find_server(folder)
        self._stopping, self._overdue = stopping, overdue
        self._socket_path = str(folder / "link")
        self._region_prefix = f"halimede_triton_{uuid.uuid4().hex[:12]}_"
        self._command = [
            str(server),
            f"--model-repository={write_repository(config, folder / 'models', tensorrt_llm)}",
            f"--backend-config=python,shm-region-prefix-name={self._region_prefix}",
            f"--exit-timeout-secs={round(EXIT_SECONDS)}",
            "--pinned-memory-pool-byte-size=0",  # no tensor here travels between Triton and a GPU
            *(f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(_MOST_GPUS)),  # else a context on each
            f"--allow-gpu-metrics={os.path.exists('/dev/nvidiactl')}",
            "--log-info=false",
            *flags,
        ]

    def run(self, healthy: Callable[[], bool], on_ready: Callable[[], None]) -> None:
        """Serve until told to stop. Ready means that the model has loaded, and `healthy`."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphaned workers become ours to end
        served, failures = False, 0
        while not self._stopping():
            server = _Server(self._command, self._socket_path)
            try:
                while not (self._stopping() or (server.loaded() and healthy())):
                    server.watch()
                if not self._stopping():
                    logger.info("Triton is serving again") if served else on_ready()
                    served, failures = True, 0
                    while not self._stopping():
                        server.watch()
                server.drain(self._overdue)
            except (_Failure, LoadError) as error:
                failures += 1
                if not served and (isinstance(error, LoadError) or failures == _FIRST_TRIES):
                    raise LoadError(str(error)) from None
                logger.error("{}; restarting Triton", error)
            finally:
                server.kill()
                for region in Path("/dev/shm").glob(f"{self._region_prefix}*"):
                    region.unlink(missing_ok=True)
            resume = time.monotonic() + min(2 ** (failures - 1) - 1, 30)
            while time.monotonic() < resume and not self._stopping():
                time.sleep(TICK_SECONDS)


class _Server:
    """One life of the tritonserver process."""

    def __init__(self, command: Sequence[str], socket_path: str) -> None:
        Path(socket_path).unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(socket_path)
        self._listener.listen()
        self._link: socket.socket | None = None
        self._unread = b""
        self._silence = 0.0  # counted in ticks, so that time in which the launcher itself was suspended is left out
        self._open: int | None = None  # requests, once the model has loaded
        self._drained = False
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])  # where the stub finds its Python
        environment = os.environ | {link.SOCKET_VARIABLE: socket_path, "PATH": path}
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True
        )
        self._relay = threading.Thread(
            target=_relay_log, args=(self._process.stderr,), name="halimede-log", daemon=True
        )
        self._relay.start()

    def loaded(self) -> bool:
        return self._open is not None

    def watch(self) -> None:
        """Take the reports of one tick."""
        if select.select([self._link or self._listener], [], [], TICK_SECONDS)[0]:
            self._silence = 0
            if self._link is None:
                self._link = self._listener.accept()[0]
            else:
                self._read(self._link.recv(1 << 16))
            return
        self._silence += TICK_SECONDS
        if (status := self._process.poll()) is not None:
            kind = LoadError if status > 0 else _Failure
            raise kind(f"tritonserver ended with status {status}")
        if self._link is None and self._silence > _CONNECT_SECONDS:
            raise _Failure(f"Triton's Python backend did not start within {_CONNECT_SECONDS:.0f} s")
        if self._open is not None and self._silence > SILENCE_SECONDS:
            raise _Failure(f"Triton's Python backend has been silent for {SILENCE_SECONDS} s")

    def drain(self, overdue: Callable[[], bool]) -> None:
        """The backend refuses new requests. Triton gets its signal only at the end, since it would refuse probes."""
        if self._open is None or self._link is None:  # still loading
            return
        with suppress(OSError, _Failure, LoadError):
            self._link.send(link.DRAIN)
            while not (self._drained or overdue()):
                self.watch()
            self._link.send(link.ABORT)
            deadline = time.monotonic() + 2 * link.REPORT_SECONDS
            while not self._drained and time.monotonic() < deadline:
                self.watch()
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):  # an idle gRPC stream keeps Triton from ever ending by itself
            self._process.wait(EXIT_SECONDS)

    def kill(self) -> None:
        """End the server and all that it started. Its clients see their connections drop."""
        self._process.kill()
        self._process.wait()
        ending = []
        for process in psutil.Process().children(recursive=True):
            environment = {}
            with suppress(psutil.Error):
                environment = process.environ()
            ours = environment.get(link.SOCKET_VARIABLE) == self._listener.getsockname()  # the rest were inherited
            if ours:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            if ours or not environment:  # a process that is ending already has none
                ending.append(process)
        psutil.wait_procs(ending, timeout=10)
        self._relay.join(1)
        self._listener.close()
        if self._link:
            self._link.close()

    def _read(self, data: bytes) -> None:
        if not data:
            raise _Failure("Triton's Python backend died")
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            report: link.Report = json.loads(line)
            if "refused" in report:
                raise LoadError(report["refused"])
            if "broken" in report:
                raise _Failure(report["broken"])
            self._open = report["open"]
            self._drained = report["draining"] and not self._open


def _relay_log(log: BufferedReader) -> None:
    with log:
        while data := log.read1():
            if data.rpartition(b"\n")[2].startswith(b"E"):  # Triton writes a line in pieces
                data += log.readline()
            with suppress(OSError, ValueError):
                sys.stderr.buffer.write(_NO_DRIVER.sub(b"", data))
                sys.stderr.flush()
