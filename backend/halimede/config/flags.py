"""The engine's flags: one per EngineConfig field, plus the spellings of `vllm serve` and InfiniLM."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.config.vllm import translate
from halimede.protocol.errors import LoadError, did_you_mean

_ALIASES = {
    "enable_expert_parallel": ["-ep"],
    "tensor_parallel_size": ["-tp", "--tp"],
    "pipeline_parallel_size": ["-pp", "--pp"],
    "data_parallel_size": ["-dp", "--dp"],
    "max_num_seqs": ["--max-batch-size"],
    "quantization": ["-q"],
    "gpu_memory_utilization": ["--device-memory-utilization"],
    "speculative_config": ["-sc"],
    "num_draft_tokens": ["--speculative-tokens"],
    "nnodes": ["-n"],
    "node_rank": ["-r"],
}
_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
_INFINILM_BLOCK_SIZE = 256


class Parser(argparse.ArgumentParser):
    """Suggests the nearest flag, command or choice for one that it does not know."""

    def suggestion(self, unknown: Sequence[str]) -> str:
        flags = (word.partition("=")[0] for word in unknown if word.startswith("--"))
        return next(filter(None, (did_you_mean(flag, self._option_string_actions) for flag in flags)), "")

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            message += self.suggestion(message.split())
        elif wrong := re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message):
            message += did_you_mean(wrong[1], wrong[2].replace("'", "").split(", "))
        self.exit(2, f"usage: see `{self.prog} --help`\n{self.prog}: error: {message}\n")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text here, and unset flags stay None: EngineConfig alone converts, checks and fills in."""
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="a checkpoint folder or a hub name")
    group = parser.add_argument_group("engine")
    for name, field in EngineConfig.model_fields.items():
        names = ["--" + name.replace("_", "-"), *_ALIASES.get(name, [])]
        if field.annotation is bool:
            state = " (default: on)" if field.default else ""
            group.add_argument(*names, action=argparse.BooleanOptionalAction, help=f"{field.description}{state}")
        elif name == "served_model_aliases":
            group.add_argument(*names, action="append", metavar="TEXT", help=field.description)
        elif field.default == ():
            group.add_argument(*names, nargs="+", action="extend", metavar="TEXT", help=field.description)
        else:
            default = "" if field.is_required() or field.default is None else f" (default: {field.default})"
            group.add_argument(
                *names, dest=name, metavar=_metavar(field.annotation), help=f"{field.description}{default}"
            )

    group = parser.add_argument_group("InfiniLM's flags")
    group.add_argument(
        "--enable-graph", dest="enforce_eager", action="store_false", default=None, help="--no-enforce-eager"
    )
    group.add_argument("--enable-paged-attn", action="store_true", help="attention is always paged")
    group.add_argument("--backend", choices=["cpp"], help="changes nothing")
    group.add_argument("--warmup", action="store_true", help="the kernels are always warmed up at load")


def model_name(args: argparse.Namespace) -> str | None:
    """The model, whether it was given by position or by --model."""
    if args.model and args.model_argument and args.model != args.model_argument:
        raise LoadError(f"model: given twice, as {args.model_argument} and as --model {args.model}")
    return args.model_argument or args.model


def engine_config(
    args: argparse.Namespace, more: Mapping[str, Any] | None = None, idle: list[str] | None = None
) -> EngineConfig:
    """`more` are vLLM's other arguments. The names of those that have no effect are added to `idle`, else logged."""
    values: dict[str, Any] = {
        "max_model_len": os.environ.get("MAX_MODEL_LEN") or None,
        "allow_long_max_model_len": os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") or None,
        "allow_runtime_lora_updating": os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") or None,
        "enable_rollout_api": os.environ.get("VLLM_SERVER_DEV_MODE") or None,
        "batch_invariant": os.environ.get("VLLM_BATCH_INVARIANT") or None,
    }
    values |= {name: value for name in EngineConfig.model_fields if (value := getattr(args, name)) is not None}
    values["model"] = model_name(args)
    if not values["model"]:
        raise LoadError("model: give a checkpoint folder or a hub name, by position or with --model")
    values, unused = translate(values | dict(more or {}))
    if idle is not None:
        idle += unused
    elif unused:
        logger.info("These settings have no effect here: {}", ", ".join(unused))
    values |= {name: short_number(values[name]) for name in _COUNTS if isinstance(values.get(name), str)}

    config = EngineConfig(**{name: value for name, value in values.items() if value is not None})
    if config.num_blocks is not None and args.num_blocks is not None and args.block_size is None:
        return config.model_copy(update={"num_blocks": config.num_blocks * _INFINILM_BLOCK_SIZE // config.block_size})
    return config


def short_number(text: str) -> int | str:
    """vLLM's short numbers: 4k is 4,000 and 4K is 4,096. Anything else is left for EngineConfig to judge."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([kmgKMG])", text.strip())
    if not match:
        return text
    base = 1024 if match[2].isupper() else 1000
    return round(float(match[1]) * base ** ("kmg".index(match[2].lower()) + 1))


def _metavar(annotation: Any) -> str:
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is Literal:
            return "{" + ",".join(get_args(kind)) + "}"
        if kind in (int, float):
            return "N"
    return "TEXT"
