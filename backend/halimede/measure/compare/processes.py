"""The contenders' processes: started on free loopback ports, and ended together with their children."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil

from halimede.measure.machine import family
from halimede.measure.targets.openai import OpenAITarget
from halimede.measure.targets.triton import TritonTarget

_START_SECONDS = 600


class Failed(Exception):
    """A contender did not start, or did not do all the work that it was given."""


class Child:
    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (open for the child's life)
        self.began = time.perf_counter()
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if isinstance(self, Library) else self._log,
            stderr=self._log,
            text=True,
        )

    def failure(self, what: str) -> Failed:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        return Failed(f"{what}; its log ends: {self._log.read().decode(errors='replace').strip()}")

    def wait_for_health(self, port: int, seconds: float = _START_SECONDS) -> float:
        """Seconds from the launch to the first healthy answer."""
        while self.process.poll() is None and time.perf_counter() - self.began < seconds:
            with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as link:
                link.request("GET", "/health")
                if link.getresponse().status == 200:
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
        ports = dict(zip(("--port", "--grpc-port", "--http-port", "--metrics-port"), _free_ports(4), strict=True))
        self.port, self.grpc_port = ports["--port"], ports["--grpc-port"]
        if "--no-triton" in flags:
            ports = {"--port": self.port}
        command = [sys.executable, "-m", "halimede.cli", "serve", model, "--host", "127.0.0.1", *flags]
        super().__init__([*command, *(f"{flag}={port}" for flag, port in ports.items())], environment)
        self._clients = ExitStack()

    def connect(self) -> None:
        self.start_seconds = self.wait_for_health(self.port)
        self.triton = self._clients.enter_context(closing(TritonTarget(f"127.0.0.1:{self.grpc_port}")))
        self.gateway = OpenAITarget(f"http://127.0.0.1:{self.port}", api_key=os.environ.get("HALIMEDE_API_KEY"))

    def close(self) -> None:
        self._clients.close()
        super().close()


class LlamaServer(Child):
    def __init__(self, program: Path, model: Path, threads: int, flags: Sequence[str]) -> None:
        (self.port,) = _free_ports(1)
        fixed = ["--host", "127.0.0.1", "--offline", "--no-ui", "--cache-ram", 0, "--threads-http", 36]
        super().__init__([program, "-m", model, "--port", self.port, "-t", threads, "-tb", threads, *fixed, *flags])

    def connect(self) -> None:
        self.wait_for_health(self.port)
        self.target = OpenAITarget(f"http://127.0.0.1:{self.port}")


class Library(Child):
    """peer.py in the given Python. It times itself, so it pays for no transport."""

    def __init__(self, python: Path, name: str, model: Path, threads: int) -> None:
        super().__init__([python, Path(__file__).with_name("peer.py"), name, model, threads])

    def connect(self) -> None:
        self.version = self._answer()["version"]

    def generate(self, prompts: Sequence[Any], tokens: int) -> tuple[float, int]:
        """The seconds taken, and the tokens made."""
        with suppress(BrokenPipeError):
            print(json.dumps({"prompts": prompts, "tokens": tokens}), file=self.process.stdin, flush=True)
        answer = self._answer()
        return answer["seconds"], answer["tokens"]

    def _answer(self) -> dict[str, Any]:
        if self.process.stdout and (line := self.process.stdout.readline()):
            return json.loads(line)
        raise self.failure("the peer stopped")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
