"""The peers' processes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.processes import Child, free_ports


class LlamaServer(Child):
    def __init__(self, program: Path, model: Path, threads: int, flags: Sequence[str]) -> None:
        (self.port,) = free_ports(1)
        fixed = ["--host", "127.0.0.1", "--offline", "--no-ui", "--cache-ram", 0, "--threads-http", 36]
        super().__init__([program, "-m", model, "--port", self.port, "-t", threads, "-tb", threads, *fixed, *flags])

    def connect(self) -> None:
        self.wait_for_health(self.port)
        self.endpoint = OpenAIEndpoint(f"http://127.0.0.1:{self.port}")


class Script(Child):
    """A script that times itself, so that it pays for no transport. It answers each line of JSON with another."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
        super().__init__(command, environment, piped=True)

    def connect(self) -> None:
        self.version = self._answer()["version"]

    def ask(self, **call: Any) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            print(json.dumps(call), file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> dict[str, Any]:
        if self.process.stdout and (line := self.process.stdout.readline()):
            return json.loads(line)
        raise self.failure("the peer stopped")


class Library(Script):
    """library.py in the given Python."""

    def __init__(self, python: Path, name: str, model: Path, threads: int) -> None:
        super().__init__([python, Path(__file__).with_name("library.py"), name, model, threads])

    def generate(self, prompts: Sequence[Any], tokens: int) -> tuple[float, int]:
        """The seconds taken, and the tokens made."""
        answer = self.ask(prompts=prompts, tokens=tokens)
        return answer["seconds"], answer["tokens"]
