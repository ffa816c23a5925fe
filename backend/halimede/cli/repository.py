"""halimede repository: add a model to a repository that any Triton server with Halimede installed can load."""

import argparse
import json
import os
import shlex
from pathlib import Path
from typing import Any

from halimede.cli.launch_line import add_launch_flags, add_tensorrt_flag, launch_config
from halimede.config.hub import absolute_name
from halimede.config.lora import named_adapters
from halimede.protocol.errors import LoadError
from halimede.serving.launcher.repository import triton_model_name, write_repository
from halimede.serving.triton.tensorrt_tensors import THIN_MODELS

_MAY_BE_PATHS = ("model", "draft_model", "tokenizer", "chat_template", "allowed_local_media_path", "mmproj")
_FOLDERS = ("download_dir", "kv_offloading_path")  # which need not exist yet


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tensorrt_flag(parser)
    add_launch_flags(parser, serves=False)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the repository; it is created if need be")
    parser.add_argument("--force", action="store_true", help="rewrite the files of a model that is there already")


def run(args: argparse.Namespace) -> int:
    config = launch_config(args, serves=False)
    if config.node_rank:
        raise LoadError("--node-rank: only node 0 runs Triton; start the other nodes with `halimede serve`")
    local: dict[str, Any] = {name: absolute_name(path) for name in _MAY_BE_PATHS if (path := getattr(config, name))}
    if (speculation := config.speculative_config) and isinstance(speculation.get("model"), str):
        local["speculative_config"] = speculation | {"model": absolute_name(speculation["model"])}
    if config.generation_config not in ("auto", "vllm"):
        local["generation_config"] = absolute_name(config.generation_config)
    if adapters := named_adapters(config).items():
        local["lora_modules"] = tuple(
            json.dumps({"name": name, "path": absolute_name(path)}) for name, path in adapters
        )
    local |= {name: os.path.abspath(os.path.expanduser(path)) for name in _FOLDERS if (path := getattr(config, name))}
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
