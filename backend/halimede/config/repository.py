"""Reads a model's settings from a Triton repository: model.json or MindIE's file, and config.pbtxt's parameters."""

import json
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from halimede.config.engine import EngineConfig, parse_device_groups
from halimede.config.mindie import read_mindie
from halimede.config.text import ENCODING_PARAMETER, read_json, text_encoding
from halimede.config.vllm import translate
from halimede.protocol.errors import LoadError

_TRITONS_PARAMETERS = (
    "EXECUTION_ENV_PATH",
    "FORCE_CPU_ONLY_INPUT_TENSORS",
    "tensorrt_llm",
)  # the last is for tensors.py


def read_model(version_folder: Path, parameters: Mapping[str, str]) -> tuple[EngineConfig, list[str]]:
    """The model's settings, and the keys among them that have no effect."""
    rest = {name: value for name, value in parameters.items() if name not in _TRITONS_PARAMETERS}
    overrides = _take_overrides(rest)
    encoding = _take_encoding(rest)
    model_json = version_folder / "model.json"
    if "engine_config_path" in rest:
        config, idle = read_mindie(_find(rest.pop("engine_config_path"), version_folder.parent), overrides, encoding)
        idle += [model_json.name] if model_json.exists() else []
    elif model_json.exists():
        config, idle = _read_model_json(model_json, overrides, encoding)
    else:
        raise LoadError(f"{model_json} is missing, and config.pbtxt has no parameter engine_config_path")
    return config, [*idle, *rest]


def _take_encoding(parameters: dict[str, str]) -> str | None:
    try:
        return text_encoding(parameters.pop("encoding")) if "encoding" in parameters else None
    except ArgumentTypeError as error:
        raise LoadError(f"config.pbtxt: encoding: {error}") from None


def _take_overrides(parameters: dict[str, str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    if (replicas := parameters.pop("model_instance_number", None)) is not None:
        if not re.fullmatch(r"0{0,8}[1-9][0-9]{0,8}", replicas.strip()):
            raise LoadError(f"config.pbtxt: model_instance_number: must be a positive integer (got {replicas!r:.80})")
        overrides["data_parallel_size"] = int(replicas)
    for name in ("npu_device_ids", "device_ids"):
        if name in parameters:
            try:
                groups = parse_device_groups(text := parameters.pop(name))
            except ValueError as error:
                raise LoadError(f"config.pbtxt: {name}: {error} (got {text!r:.80})") from None
            if overrides.setdefault("device_ids", groups) != groups:
                raise LoadError("config.pbtxt: npu_device_ids and device_ids differ; give one of them")
    return overrides


def _find(name: str, model_folder: Path) -> Path:
    given = Path(os.path.expanduser(name))
    for path in (given, model_folder / given):
        if os.path.isfile(path):
            return path
    raise LoadError(f"config.pbtxt: engine_config_path: no file {name} in {Path.cwd()} or in {model_folder}")


def _read_model_json(path: Path, overrides: Mapping[str, Any], encoding: str | None) -> tuple[EngineConfig, list[str]]:
    values = {key: value for key, value in read_json(path, encoding, ENCODING_PARAMETER).items() if value is not None}
    try:
        settings, idle = translate(values)
        config = EngineConfig(**settings | dict(overrides))
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None
    if not (listed := path.with_name("multi_lora.json")).exists():
        return config, idle
    if not config.enable_lora:
        return config, [*idle, f"{listed.name} (it needs enable_lora)"]
    return config.model_copy(update={"lora_modules": (*config.lora_modules, *_read_multi_lora(listed, encoding))}), idle


def _read_multi_lora(path: Path, encoding: str | None) -> Iterator[str]:
    """The vLLM backend's list of adapters. A relative folder may lie beside it."""
    for name, folder in read_json(path, encoding, ENCODING_PARAMETER).items():
        if not isinstance(folder, str):
            raise LoadError(f"{path}: {name!r:.80} must name a folder or a hub repository")
        beside = not os.path.isdir(folder) and os.path.isdir(path.parent / folder)
        yield json.dumps({"name": name, "path": str(path.parent / folder) if beside else folder})
