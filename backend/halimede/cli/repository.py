"""halimede repository: add a model to a repository that any Triton server with Halimede installed can load."""

import argparse
import json
import os
import shlex
from pathlib import Path
from typing import Any

from halimede.cli.launch_line import add_launch_flags, add_tensorrt_flag, launch_config
from halimede.config.hub import split_type
from halimede.config.lora import named_adapters
from halimede.protocol.errors import LoadError
from halimede.serving.launcher.repository import triton_model_name, write_repository
from halimede.serving.triton.tensorrt_tensors import THIN_MODELS

_MAY_BE_PATHS = ("model", "draft_model", "tokenizer", "chat_template", "allowed_local_media_path", "download_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tensorrt_flag(parser)
    add_launch_flags(parser, serves=False)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the repository; it is created if need be")
    parser.add_argument("--force", action="store_true", help="rewrite the files of a model that is there already")


def run(args: argparse.Namespace) -> int:
    config = launch_config(args, serves=False)
    if config.node_rank:
        raise LoadError("--node-rank: only node 0 runs Triton; start the other nodes with `halimede serve`")
    local: dict[str, Any] = {name: _absolute(path) for name in _MAY_BE_PATHS if (path := getattr(config, name))}
    if (speculation := config.speculative_config) and isinstance(speculation.get("model"), str):
        local["speculative_config"] = speculation | {"model": _absolute(speculation["model"])}
    if config.generation_config not in ("auto", "vllm"):
        local["generation_config"] = _absolute(config.generation_config)
    if adapters := named_adapters(config).items():
        local["lora_modules"] = tuple(json.dumps({"name": name, "path": _absolute(path)}) for name, path in adapters)
    config = config.model_copy(update=local)  # Triton may be started from anywhere

    repository = args.folder.expanduser()
    folder = repository / triton_model_name(config)
    if folder.exists() and not args.force:
        raise LoadError(f"{folder} exists: give --force to rewrite it, or another --served-model-name")
    for name in () if args.force else THIN_MODELS.get(args.tensorrt_llm, ()):
        if (repository / name).exists():
            raise LoadError(f"{repository / name} exists: give --force to rewrite it")
    write_repository(config, repository, args.tensorrt_llm)
    print(f"Wrote {folder}. Serve it with: tritonserver --model-repository={shlex.quote(str(repository))}")
    return 0


def _absolute(name: str) -> str:
    """A hub name, or any other text that is no path, stays as it is."""
    path, (base, tag) = os.path.expanduser(name), split_type(os.path.expanduser(name))
    if tag and os.path.isdir(base):
        return f"{os.path.abspath(base)}:{tag}"
    return os.path.abspath(path) if os.path.exists(path) else name
