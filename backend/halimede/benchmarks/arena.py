"""Runs one contender on one workload. A contender starts when it is first needed, and waits idle between its turns."""

import json
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from halimede.benchmarks import texts
from halimede.benchmarks.peers import Library, LlamaServer
from halimede.benchmarks.plan import Contender, Side, Workload
from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.measure.datasets import find_dataset, read_records
from halimede.measure.endpoints.base import Completion, Endpoint
from halimede.measure.load import Run, run_load
from halimede.measure.machine import PeakMemory, family
from halimede.measure.processes import Failed, HalimedeServer
from halimede.measure.prompts import random_requests
from halimede.measure.roofline import ModelCost
from halimede.measure.trace import LoadRequest
from halimede.protocol import schema
from halimede.protocol.errors import LoadError
from halimede.protocol.params import SamplingParams

QUANTIZED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SPECULATIVE_TOKENS = 7
LLAMA_DRAFTS = ["--spec-draft-n-max", "3", "--spec-draft-p-min", "0.75"]
SAMPLED = {
    "temperature": 0.8,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.2,
}


@dataclass(frozen=True)
class Setup:
    model: str
    large_model: str
    dataset: Path
    llama_server: Path | None = None
    gguf_dir: Path | None = None
    openvino_python: Path | None = None
    encoding: str | None = None  # of the dataset
    quantized_model: str = QUANTIZED_MODEL
    hybrid_model: str | None = None


@dataclass
class _Running:
    program: Any
    users: set[Contender | Side] = field(default_factory=set)


class Arena:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.versions: dict[str, str] = {}  # of the peers that have started
        self._running: dict[Hashable, _Running] = {}
        self._used: list[_Running] = []  # by the run under way
        self._warm: set[Side] = set()
        self._context: list[int] = []
        self._answers: dict[Hashable, list[Completion]] = {}

    def missing(self, contender: Contender, workload: Workload) -> str | None:
        """Why this cannot be run here, if it cannot."""
        if contender.hybrid and not self.setup.hybrid_model:
            return "needs --hybrid-model"
        programs = {
            "llama.cpp": (self.setup.llama_server, "--llama-server"),
            "openvino": (self.setup.openvino_python, "--openvino-python"),
        }
        if contender.kind in programs:
            for path, flag in (programs[contender.kind], (self._gguf(contender), "--gguf-dir")):
                if path is None or not path.is_file():
                    return f"{flag}: no file {path}" if path else f"needs {flag}"
        if contender.gguf and not ((file := self._gguf(contender)) and file.is_file()):
            return f"--gguf-dir: no file {file}" if file else "needs --gguf-dir"
        if contender.draft == "small-int8" and not Path(self._draft(contender)).is_file():
            return f"--gguf-dir: no file {self._draft(contender)}"
        try:
            _checkpoint(self._model(contender))
            if workload.kind == "perplexity":
                _ = self._problems
        except LoadError as error:
            return str(error)
        return None

    def measure(self, contender: Contender, workload: Workload, pair: int) -> float:
        """The figure, in the workload's unit. `pair` counts from 0, and gives both sides the same text."""
        try:
            return self._measure(contender, workload, pair)
        finally:
            while self._used:
                self._used.pop().users.add(_user(contender, workload))

    def keep_only(self, sides: Sequence[Side]) -> None:
        """Stops the servers that have run none of these."""
        wanted = {_user(*side) for side in sides}
        for key, running in list(self._running.items()):
            if wanted.isdisjoint(running.users):
                del self._running[key]
                running.program.close()

    def close(self) -> None:
        self.keep_only([])

    def _measure(self, contender: Contender, workload: Workload, pair: int) -> float:
        match workload.kind:
            case "rate" | "first_token":
                seconds, tokens = self._generate(contender, workload)
                return tokens / seconds if workload.kind == "rate" else seconds
            case "decode":
                return self._decode(contender, workload)
            case "quote" | "chat":
                return self._answer(contender, workload, pair)
            case "reading":
                return self._reading(contender, workload)
            case "bandwidth":
                from halimede.measure.cpu_limits import measure_limits  # imports torch

                return measure_limits(cpu_count())[0] / 1e9
            case "size":
                return self._size(contender) / 1e6
            case "load_peak":
                return self._load_peak(contender)
            case "load_allowance":
                return 2 * self._size(contender) / 1e6 + 600
            case "perplexity":
                return self._perplexity(contender, workload)
            case "memory":
                return self._memory(contender, workload)
            case "allowance":
                return self._allowance(contender, workload)
            case "start":
                return self._start_seconds(contender, workload)
            case "step":
                return self._step(contender, workload)

    def _generate(self, contender: Contender, workload: Workload) -> tuple[float, int]:
        """Seconds and tokens for cold, distinct prompts. A short untimed run comes before the first of its kind."""
        streams, sampling = workload.streams, SAMPLED if workload.sampled else {}

        def generate(count: int, input_len: int, output_len: int) -> tuple[float, int]:
            vocabulary = _checkpoint(self._model(contender)).vocab_size
            requests = random_requests(count, input_len, output_len, vocabulary, **sampling)
            if contender.kind in ("openvino", "transformers"):
                seconds, tokens = self._library(contender).generate(
                    [request.prompt for request in requests], output_len
                )
            else:
                run = _complete(self._endpoint(contender, workload), requests, streams)
                seconds, tokens = run.elapsed, sum(trace.tokens for trace in run.traces)
            if tokens != count * output_len:
                raise Failed(f"it made {tokens} tokens, not {count * output_len}")
            return seconds, tokens

        if (contender, workload) not in self._warm:
            self._warm.add((contender, workload))
            generate(min(streams, 32), 8, 2)
        return generate(workload.requests or streams, workload.input_len, workload.output_len)

    def _decode(self, contender: Contender, workload: Workload) -> float:
        """Every run has the same prompt, which each server computes once. Only the tokens after the first count."""
        (request,) = random_requests(
            1, workload.input_len, workload.output_len, _checkpoint(self.setup.model).vocab_size
        )
        self._context = self._context or [int(token) for token in request.prompt]
        run = _complete(self._endpoint(contender, workload), [LoadRequest(self._context, request.sampling)], 1)
        if run.traces[0].tokens != workload.output_len:
            raise Failed(f"it made {run.traces[0].tokens} tokens, not {workload.output_len}")
        return 1 / run.values("DecodeTime")[0]

    def _reading(self, contender: Contender, workload: Workload) -> float:
        """Each token reads the whole file once. That holds for a model whose embedding is also its head."""
        vocabulary = _checkpoint(self._model(contender)).vocab_size
        requests = random_requests(1, workload.input_len, workload.output_len, vocabulary)
        run = _complete(self._endpoint(contender, workload), requests, 1)
        return self._size(contender) / run.values("DecodeTime")[0] / 1e9

    def _size(self, contender: Contender) -> float:
        """Bytes of the GGUF file, or else of the weights that the server holds."""
        if contender.gguf:
            return Path(self._model(contender)).stat().st_size
        with closing(self._launch(contender)) as server:
            server.connect()
            return float(re.findall(r"([\d,]+) MiB of", server.log())[0].replace(",", "")) * 2**20

    def _load_peak(self, contender: Contender) -> float:
        """With no packed weights kept from an earlier start."""
        with closing(self._launch(contender, {"HALIMEDE_WEIGHT_CACHE_GIB": "0"})) as server:
            server.connect()
            statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in family(server.process.pid)]
        return max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) * 1024 / 1e6

    def _answer(self, contender: Contender, workload: Workload, pair: int) -> float:
        prompts = texts.QUESTIONS if workload.kind == "chat" else [texts.QUOTE.format(text) for text in texts.PASSAGES]
        endpoint, peer = self._endpoint(contender, workload), contender.kind == "llama.cpp"

        def ask(index: int, tokens: int = workload.output_len) -> Completion:
            cold = {"cache_prompt": False} if peer else {"cache_salt": str(random.random())}
            sampling = {"temperature": workload.temperature, "seed": index, "max_tokens": tokens}
            return endpoint.generate(prompts[index % len(prompts)], chat=True, **sampling, **cold)

        if (contender, workload) not in self._warm:
            self._warm.add((contender, workload))
            ask(pair - 1, 4)
        with ThreadPoolExecutor(workload.streams) as threads:
            began = time.perf_counter()
            answers = list(threads.map(ask, range(pair * workload.streams, (pair + 1) * workload.streams)))
            seconds = time.perf_counter() - began
        if not peer and self._answers.setdefault((self._model(contender), workload, pair), answers) != answers:
            raise Failed("its text differs from that of the other side")
        return sum(answer.length for answer in answers) / seconds

    def _perplexity(self, contender: Contender, workload: Workload) -> float:
        sampling = SamplingParams(max_tokens=0, prompt_logprobs=0)
        call = schema.GenerateRequest(prompts=[*self._problems[: workload.requests]], sampling=sampling)
        choices = self._halimede(contender).triton.client.ask(call)["choices"]
        logprobs = [token["logprob"] for choice in choices for token in choice["prompt_logprobs"][1:]]
        return math.exp(-math.fsum(logprobs) / len(logprobs))

    def _memory(self, contender: Contender, workload: Workload) -> float:
        """A new server, since an older one also holds cached blocks. Its largest process is the engine's."""
        vocabulary = _checkpoint(self._model(contender)).vocab_size
        with closing(self._launch(contender)) as server:
            server.connect()
            engine = max(family(server.process.pid), key=lambda process: process.memory_info().rss)
            requests = random_requests(workload.streams, workload.input_len, workload.output_len, vocabulary)
            with PeakMemory([engine]) as peak:
                _complete(server.triton, requests, workload.streams)
        return peak.bytes / 1e6

    def _allowance(self, contender: Contender, workload: Workload) -> float:
        settings = {"quantization": "int8"} if contender.int8 else {}
        cost = ModelCost.of(_checkpoint(self._model(contender)).text_config, settings)
        if cost is None:
            raise Failed("the size of this architecture's weights is not known")
        tokens = workload.streams * (workload.input_len + workload.output_len)
        weights = self._size(contender) if contender.gguf else cost.weight_bytes
        return (1.15 * weights + tokens * cost.kv_bytes) / 1e6 + 600

    def _start_seconds(self, contender: Contender, workload: Workload) -> float:
        if not workload.no_kernel_cache:
            self._halimede(contender)  # fills the kernel cache, if nothing has yet
        with tempfile.TemporaryDirectory() as empty:
            environment = {"HALIMEDE_CACHE": empty} if workload.no_kernel_cache else None
            with closing(self._launch(contender, environment)) as server:
                server.connect()
                return server.start_seconds

    def _step(self, contender: Contender, workload: Workload) -> float:
        from halimede.benchmarks.host import TinyModel  # imports torch

        model = self._keep((contender, workload.streams), lambda: TinyModel(workload.streams, contender.ranks))
        return 1000 * model.step_seconds(workload)

    def _endpoint(self, contender: Contender, workload: Workload) -> Endpoint:
        if contender.kind == "llama.cpp":
            return self._llama(contender, workload).endpoint
        if contender.kind == "in_process":
            from halimede.measure.endpoints.local import LocalEndpoint  # imports torch

            config = EngineConfig(model=str(_checkpoint(self._model(contender)).path))
            return self._keep("in_process", lambda: LocalEndpoint(config))
        server = self._halimede(contender)
        return server.gateway if contender.kind == "gateway" else server.triton

    def _halimede(self, contender: Contender) -> HalimedeServer:
        return self._keep((self._model(contender), *self._flags(contender)), lambda: self._launch(contender))

    def _launch(self, contender: Contender, environment: dict[str, str] | None = None) -> HalimedeServer:
        path = Path(self._model(contender)) if contender.gguf else _checkpoint(self._model(contender)).path
        return HalimedeServer(path, self._flags(contender), environment)

    def _llama(self, contender: Contender, workload: Workload) -> LlamaServer:
        """A server for each workload, with just its slots and context and the faster of its two attention kernels."""
        program, model = self.setup.llama_server, self._gguf(contender)
        assert program and model
        slot = 256 * math.ceil((workload.input_len + workload.output_len + 1) / 256)
        flash = "on" if workload.streams > 1 or workload.kind == "first_token" else "off"
        flags = ["-np", str(workload.streams), "-c", str(workload.streams * slot), "-fa", flash]
        if contender.draft:
            flags += ["--spec-type", "draft-simple", "-md", self._draft(contender), *LLAMA_DRAFTS]
        if "llama.cpp" not in self.versions:
            told = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
            self.versions["llama.cpp"] = (told.stdout + told.stderr).partition("version: ")[2].partition("\n")[0]
        return self._keep((model, *flags), lambda: LlamaServer(program, model, cpu_count(), flags))

    def _library(self, contender: Contender) -> Library:
        python, model = self.setup.openvino_python, self._gguf(contender)
        if contender.kind == "transformers":
            python, model = Path(sys.executable), _checkpoint(self._model(contender)).path
        assert python and model
        name = "-".join(filter(None, [contender.kind, contender.products]))
        library = self._keep((name, model), lambda: Library(python, name, model, cpu_count()))
        self.versions[contender.kind] = library.version
        return library

    def _keep(self, key: Hashable, start: Callable[[], Any]) -> Any:
        if key not in self._running:
            self._running[key] = _Running(program := start())
            if hasattr(program, "connect"):
                program.connect()
        self._used.append(self._running[key])
        return self._running[key].program

    def _model(self, contender: Contender) -> str:
        return str(self._gguf(contender)) if contender.gguf else self._original(contender)

    def _original(self, contender: Contender) -> str:
        return str(getattr(self.setup, contender.model))

    def _gguf(self, contender: Contender) -> Path | None:
        name = f"{Path(self._original(contender)).name}-{contender.gguf or ('q8_0' if contender.int8 else 'f16')}.gguf"
        return self.setup.gguf_dir / name if self.setup.gguf_dir else None

    def _draft(self, contender: Contender) -> str:
        if contender.draft == "small-int8":
            return str(self._gguf(Contender("", "triton", int8=True)))
        return str(_checkpoint(self.setup.model).path)

    def _flags(self, contender: Contender) -> list[str]:
        flags = {
            "--quantization=int8": contender.int8,
            "--quantization=int4": contender.int4,
            "--kv-cache-dtype=int8": contender.int8_cache,
            f"--speculative-tokens={SPECULATIVE_TOKENS}": contender.speculative,
            f"--cpu-products={contender.products}": bool(contender.products),
            "--self-draft": contender.draft == "self",
        }
        if contender.draft not in ("", "self"):
            loading = {"load_format": "dummy" if contender.draft == "random" else "auto"}
            flags[
                f"--speculative-config={json.dumps({'model': self._draft(contender), 'draft_load_config': loading})}"
            ] = True
        return [flag for flag, wanted in flags.items() if wanted]

    @cached_property
    def _problems(self) -> list[str]:
        records = read_records(find_dataset(self.setup.dataset), ["question", "answer"], self.setup.encoding)
        return [f"{record['question']}\n{record['answer']}" for record in records]


def _user(contender: Contender, workload: Workload) -> Contender | Side:
    """llama.cpp has a server for each workload."""
    return (contender, workload) if contender.kind == "llama.cpp" else contender


@cache
def _checkpoint(model: str) -> Checkpoint:
    return open_checkpoint(EngineConfig(model=model))


def _complete(endpoint: Endpoint, requests: Sequence[LoadRequest], streams: int) -> Run:
    run = run_load(endpoint, requests, streams)
    if len(run.traces) < run.total:
        raise KeyboardInterrupt
    if errors := [trace.error for trace in run.traces if trace.error]:
        raise Failed(f"{len(errors)} of {run.total} requests failed: {errors[0]}")
    return run
