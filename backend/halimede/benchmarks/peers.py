"""The processes of the peers."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.processes import Child, reserve_port


class LlamaServer(Child):
    def __init__(self, program: Path, model: Path, threads: int, flags: Sequence[str]) -> None:
        with ExitStack() as held:  # not kept: llama-server binds before it loads, and may not set SO_REUSEADDR
            self.port = reserve_port(held)
        fixed = ["--host", "127.0.0.1", "--offline", "--no-ui", "--cache-ram", 0, "--threads-http", 36]
        super().__init__([program, "-m", model, "--port", self.port, "-t", threads, "-tb", threads, *fixed, *flags])

    def connect(self) -> None:
        self.wait_for_health(self.port)
        self.endpoint = OpenAIEndpoint(f"http://127.0.0.1:{self.port}")


class Library(Child):
    """library.py in the given Python. It times itself, so that it pays for no transport."""

    def __init__(self, python: Path, name: str, model: Path, threads: int) -> None:
        super().__init__([python, Path(__file__).with_name("library.py"), name, model, threads], piped=True)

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
