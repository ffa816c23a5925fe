"""LoRA adapters as PEFT saves them: where they are, and what their `adapter_config.json` asks for."""

import hashlib
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import regex
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import MAX_LORA_RANK, EngineConfig
from halimede.config.host import available_memory
from halimede.config.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_adapter
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError
from halimede.protocol.request import Adapter
from halimede.protocol.validation import validating

MAX_ADAPTER_BYTES = 32 << 30
MAX_ADAPTER_NAME = 1024
_USUAL_SLOTS = 8
_COPIES = 4  # the file, its tensors, and those in float32
_LACKING = {  # by the key that asks for it
    "lora_bias": "biases",
    "trainable_token_indices": "trained tokens",
    "layer_replication": "repeated layers",
    "target_parameters": "adapters on experts",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")  # the others also change the base's weights


class AdapterConfig(BaseModel):
    """The keys that the update depends on. The tensors themselves say which matrices it is for."""

    model_config = ConfigDict(allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict, max_length=65536)
    alpha_pattern: dict[str, float] = Field(default_factory=dict, max_length=65536)
    bias: Literal["none"] = "none"
    base_model_name_or_path: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "AdapterConfig":
        values = {key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if value is not None}
        advice = "merge it into its base with PEFT's merge_and_unload"
        for key in filter(values.get, _LACKING):
            raise LoadError(f"{folder / ADAPTER_CONFIG}: {key}: Halimede lacks {_LACKING[key]}; {advice}")
        if str(start := values.get("init_lora_weights", True)).lower() not in _PLAIN_STARTS:
            raise LoadError(f"{folder / ADAPTER_CONFIG}: init_lora_weights: {start!r:.80} changes the base; {advice}")
        with validating(folder / ADAPTER_CONFIG):
            return cls.model_validate(values)

    @property
    def largest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = _matched(self.rank_pattern, module, self.r), _matched(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class LoraLimits:
    slots: int  # adapters that can share a step
    rank: int
    kept: int  # in host memory


def lora_limits(config: EngineConfig, checkpoint: Checkpoint) -> LoraLimits | None:
    """None if no request can have an adapter."""
    enabled = config.enable_lora or bool(config.lora_modules)
    if not (enabled or checkpoint.adapter):
        return None
    slots = config.max_loras or min(max(len(config.lora_modules), 1), _USUAL_SLOTS)
    own = min(AdapterConfig.read(checkpoint.adapter).largest_rank, MAX_LORA_RANK) if checkpoint.adapter else 0
    slots = enabled * slots + bool(own)
    return LoraLimits(slots, max(enabled * config.max_lora_rank, own), max(config.max_cpu_loras or 0, slots))


def named_adapters(config: EngineConfig) -> dict[str, str]:
    """`lora_modules`, as each name's path."""
    found: dict[str, str] = {}
    for entry in config.lora_modules:
        name, _, path = entry.partition("=")
        if entry.lstrip().startswith("{"):
            try:
                name, path = (json.loads(entry)[key] for key in ("name", "path"))
            except (ValueError, KeyError, RecursionError):
                name = ""
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise LoadError(f"lora_modules: {entry!r:.200} must be NAME=PATH, or JSON with a name and a path")
        if name in found:
            raise LoadError(f"lora_modules: the name {name!r:.80} is given twice")
        found[name] = path
    return found


def open_adapter(name: str, source: str, rank: int, cache: str | None = None) -> Adapter:
    """Checks all that needs no model. `source` is a folder or a hub name. Raises LoadError."""
    if not 0 < len(name) <= MAX_ADAPTER_NAME or not name.isprintable():
        raise LoadError(f"an adapter's name must be 1 to {MAX_ADAPTER_NAME} printable characters")
    folder = find_adapter(source, cache).absolute()
    settings = AdapterConfig.read(folder)
    if settings.largest_rank > rank:
        raise LoadError(f"{folder}: its rank, {settings.largest_rank}, is above max_lora_rank, which is {rank}")
    return Adapter(name, str(folder), content_digest(settings, read_weights(folder)[1]))


def read_weights(folder: Path) -> tuple[Path, bytes]:
    file = next((folder / name for name in ADAPTER_WEIGHTS if os.path.isfile(folder / name)), None)
    if file is None:
        raise LoadError(f"{folder}: has no {' or '.join(ADAPTER_WEIGHTS)}")
    try:
        if file.stat().st_size > MAX_ADAPTER_BYTES:
            raise LoadError(f"{file}: is larger than the limit of {MAX_ADAPTER_BYTES >> 30} GiB")
        if file.stat().st_size > available_memory() // _COPIES:
            raise LoadError(f"{file}: reading it takes {_COPIES} times its size, and there is less free memory")
        return file, file.read_bytes()
    except OSError as error:
        raise LoadError(f"{file}: {error.strerror}") from None


def content_digest(settings: AdapterConfig, weights: bytes) -> bytes:
    digest = hashlib.sha256(settings.model_dump_json(exclude={"base_model_name_or_path", "use_dora"}).encode())
    digest.update(weights)
    return digest.digest()


def _matched(patterns: dict[str, Any], module: str, default: Any) -> Any:
    """A key is a pattern for the module's last dotted parts, and the first that fits counts."""
    for pattern, value in patterns.items():
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=1):
                return value
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise LoadError(f"{ADAPTER_CONFIG}: the pattern {pattern!r:.80} cannot be used: {error}") from None
    return default
