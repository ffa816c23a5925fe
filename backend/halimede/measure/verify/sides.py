"""Starts or reaches one side of a comparison."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from halimede.config.cards import Launch
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.measure.endpoints import connect
from halimede.measure.endpoints.base import Endpoint
from halimede.measure.machine import describe_machine
from halimede.measure.processes import Failed, HalimedeServer
from halimede.measure.verify.recording import Precision, System, coarsest
from halimede.protocol.errors import LoadError

Opened = Iterator[tuple[Endpoint, System]]


@dataclass(frozen=True)
class Remote:
    url: str
    name: str | None
    api_key: str | None

    @contextmanager
    def open(self, timeout: float) -> Opened:
        with closing(connect(self.url, self.name, self.api_key, timeout)) as endpoint:
            about = endpoint.description
            precision = _precision(about["settings"], about["config"]) if about else None
            source = re.sub(r"//[^/]*@", "//", self.url.partition("?")[0])  # reports are passed on, so no secrets
            yield endpoint, System(source=source, model=endpoint.model, precision=precision)


@dataclass(frozen=True)
class Launched:
    """`halimede serve` on free loopback ports. Requests go through its gateway, so all of the deployment is tested."""

    launch: Launch
    config: EngineConfig
    api_key: str | None

    @contextmanager
    def open(self, timeout: float) -> Opened:
        precision = _precision(self.config.model_dump(), open_checkpoint(self.config, weights=False).config)
        flags = [*self.launch.flags, "--host", "127.0.0.1", "--shutdown-timeout", "0"]
        source = re.sub(
            r"(--(?:api|admin)[-_]key[ =])('[^']*'|\S+)",
            r"\1***",
            shlex.join(["halimede", "serve", *self.launch.flags]),
        )
        environment = self.launch.env
        key = self.api_key or next(filter(None, map((os.environ | environment).get, _KEY_VARIABLES)), None)
        with closing(HalimedeServer(self.config.model, flags, environment)) as server:
            try:
                server.wait_for_health(server.port, max(timeout, 600))
            except Failed as error:
                raise LoadError(f"{source}: {error}") from None
            endpoint = connect(f"http://127.0.0.1:{server.port}", None, key, timeout)
            yield endpoint, System(source=source, model=self.config.model, precision=precision, machine=_machine())


@dataclass(frozen=True)
class Transformers:
    config: EngineConfig

    @contextmanager
    def open(self, timeout: float) -> Opened:
        from halimede.measure.verify.oracle import TransformersEndpoint, transformers

        config = self.config
        source = f"transformers {transformers.__version__} --device {config.device} --dtype {config.dtype}"
        system = System(source=source, model=config.model, precision=coarsest(config.dtype), machine=_machine())
        with closing(TransformersEndpoint(config)) as endpoint:
            yield endpoint, system


Side = Remote | Launched | Transformers
_KEY_VARIABLES = ("HALIMEDE_API_KEY", "VLLM_API_KEY")


def is_url(text: str) -> bool:
    return bool(re.fullmatch(r"(?i:https?|grpc)://\S+|([\w.-]+|\[[\da-fA-F:]+\]):\d+", text))


def _precision(settings: dict[str, Any], config: dict[str, Any]) -> Precision | None:
    """A KV cache left on auto has 16 bits."""
    stored = [each.get(key) for each in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")]
    weights = coarsest(*stored) or "bfloat16" if settings["dtype"] == "auto" else settings["dtype"]
    cache = "float16" if settings["kv_cache_dtype"] == "auto" else settings["kv_cache_dtype"]
    if config.get("quantization_config"):  # the other side has the same weights, but need not round its activations
        weights = "int8"
    return coarsest(weights, *("int4" if name == "fp8" else name for name in (cache, settings["quantization"])))


def _machine() -> str:
    return "{processor}, {cores} cores".format_map(describe_machine())
