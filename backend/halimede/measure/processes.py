"""Servers to measure: started on free loopback ports, and ended together with their children."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.endpoints.triton import TritonEndpoint
from halimede.measure.machine import family
from halimede.protocol.http import is_healthy
from halimede.serving.launcher.ports import reserve

_START_SECONDS = 600


class Failed(Exception):
    """A server did not start, or did not do all the work that it was given."""


class Child:
    def __init__(
        self, command: Sequence[object], environment: Mapping[str, str] | None = None, piped: bool = False
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (open for the child's life)
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if piped else self._log,
            stderr=self._log,
            text=True,
        )

    def failure(self, what: str) -> Failed:
        return Failed(f"{what}; its log ends: {self.log()[-1000:].strip()}")

    def log(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def wait_for_health(self, port: int, seconds: float = _START_SECONDS) -> float:
        """Seconds from the launch to the first healthy answer."""
        while self.process.poll() is None and time.perf_counter() - self.began < seconds:
            if is_healthy("127.0.0.1", port, 30):
                return time.perf_counter() - self.began
            time.sleep(0.2)
        raise self.failure("the server did not start")

    def close(self) -> None:
        processes = family(self.process.pid) if self.process.poll() is None else []
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=30)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()


class HalimedeServer(Child):
    def __init__(self, model: Path | str, flags: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._held = ExitStack()
        ports = {flag: reserve_port(self._held) for flag in ("--port", "--grpc-port", "--http-port", "--metrics-port")}
        self.port, self.grpc_port = ports["--port"], ports["--grpc-port"]
        if "--no-triton" in flags:
            ports = {"--port": self.port}
        command = [sys.executable, "-m", "halimede.cli", "serve", model, "--host", "127.0.0.1", *flags]
        super().__init__([*command, *(f"{flag}={port}" for flag, port in ports.items())], environment)

    def connect(self) -> None:
        self.start_seconds = self.wait_for_health(self.port)
        self.triton = self._held.enter_context(closing(TritonEndpoint(f"127.0.0.1:{self.grpc_port}")))
        self.gateway = OpenAIEndpoint(f"http://127.0.0.1:{self.port}", api_key=os.environ.get("HALIMEDE_API_KEY"))

    def close(self) -> None:
        self._held.close()
        super().close()


def reserve_port(held: ExitStack) -> int:
    return reserve(held, "127.0.0.1").getsockname()[1]
