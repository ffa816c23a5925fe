"""The processes of the peers, and of a Halimede whose kernels are stood in for."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.processes import Child, Failed, reserve_port

STAND_IN = Path(__file__).with_name("stand_in")


class LlamaServer(Child):
    def __init__(self, program: Path, model: Path, threads: int, flags: Sequence[str]) -> None:
        with ExitStack() as held:  # not kept: llama-server binds before it loads, and may not set SO_REUSEADDR
            self.port = reserve_port(held)
        fixed = ["--host", "127.0.0.1", "--offline", "--no-ui", "--cache-ram", 0, "--threads-http", 36]
        super().__init__([program, "-m", model, "--port", self.port, "-t", threads, "-tb", threads, *fixed, *flags])

    def connect(self) -> None:
        self.wait_for_health(self.port)
        self.endpoint = OpenAIEndpoint(f"http://127.0.0.1:{self.port}")


class StandInServer:
    """Triton and a gateway of that Python's Halimede. The stub ignores PYTHONPATH, so model.py runs the stand-in."""

    def __init__(self, python: Path, model: Path, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        halimede = [python, "-m", "halimede.cli"]
        with ExitStack() as stack:
            self.port, grpc_port, metrics_port = (reserve_port(stack) for _ in range(3))
            repository = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            writer = stack.enter_context(closing(Child([*halimede, "repository", model, repository, *flags])))
            if writer.process.wait():
                raise writer.failure("the repository was not written")
            (file,) = repository.glob("*/1/model.py")
            file.write_text(
                f"{file.read_text()}\nimport runpy\nrunpy.run_path({str(STAND_IN / 'sitecustomize.py')!r})\n"
            )
            ports = [f"--grpc-port={grpc_port}", "--allow-http=false", f"--metrics-port={metrics_port}"]
            ports += ["--grpc-address=127.0.0.1", "--metrics-address=127.0.0.1"]
            triton = [python.with_name("tritonserver"), f"--model-repository={repository}", *ports]
            self._triton = stack.enter_context(closing(Child(triton, environment)))
            gateway = [*halimede, "serve", f"--triton-url=127.0.0.1:{grpc_port}", f"--port={self.port}"]
            self._gateway = stack.enter_context(closing(Child(gateway)))
            self.close = stack.pop_all().close

    def connect(self) -> None:
        try:
            self._gateway.wait_for_health(self.port, 180)
        except Failed:
            raise self._triton.failure("the server did not start") from None
        self.gateway = OpenAIEndpoint(f"http://127.0.0.1:{self.port}", api_key=os.environ.get("HALIMEDE_API_KEY"))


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
