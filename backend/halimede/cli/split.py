"""halimede split: a prefiller, a decoder and the router, on this machine."""

import argparse
import json
import os
import shlex
from typing import Any

from halimede.cli import serve
from halimede.cli.guards import refuse
from halimede.cli.launch_line import TLS_FLAGS, add_launch_flags, launch_config
from halimede.cli.words import plain_words
from halimede.config import extras
from halimede.config.engine import EngineConfig
from halimede.config.flags import Parser
from halimede.config.host import cpu_count
from halimede.protocol.errors import LoadError
from halimede.serving.gateway.settings import api_keys

_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_OF_THE_GATEWAY = ("api_key", "admin_key", "tenants", "share_prefix_cache", "root_path", "allowed_origins", *TLS_FLAGS)
_OF_ONE_SERVER = ("grpc_port", "http_port", "metrics_port", "device_ids", "node_rank", "nnodes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in _ROLES:
        about = f"more flags for the {side} server alone, as in --{side}-args='-tp 2'"
        parser.add_argument(f"--{side}-args", default="", metavar="FLAGS", help=about)
    parser.add_argument("--no-triton", action="store_true", help="run each engine in its server's own process")
    add_launch_flags(parser, serves=True)


def run(args: argparse.Namespace) -> int:
    extras.require("mooncake")
    refuse(args, _OF_THE_GATEWAY, "the router takes the requests here, and has no such setting")
    refuse(args, _OF_ONE_SERVER, "belongs to one server; give it in --prefill-args or --decode-args")
    if api_keys(None) or os.environ.get("HALIMEDE_ADMIN_KEY"):
        raise LoadError(
            "HALIMEDE_API_KEY, VLLM_API_KEY or HALIMEDE_ADMIN_KEY is set, but the router would ask for no key"
        )

    from halimede.serving.launcher.split import serve_split

    own = Parser(add_help=False, allow_abbrev=False)
    for side in _ROLES:
        own.add_argument(f"--{side}-args")
    shared, lines, first_device = own.parse_known_args(args.words)[1], [], 0
    for side, role in _ROLES.items():
        serve.add_arguments(parser := Parser(prog=f"--{side}-args", conflict_handler="resolve"))
        try:
            words = [*shared, *plain_words(shlex.split(getattr(args, f"{side}_args")), parser)]
        except ValueError as error:
            raise LoadError(f"--{side}-args: {error}") from None
        config = launch_config(parser.parse_args(words))
        ranks = config.ranks
        shares = _shares(config, ranks, first_device) | {"kv_transfer_config": _transfer(config, role)}
        lines.append([*words, *(f"--{name.replace('_', '-')}={value}" for name, value in shares.items())])
        first_device += ranks * config.data_parallel_size
    serve_split(args.host, args.port, lines[0], lines[1], config.shutdown_timeout)
    return 0


def _shares(config: EngineConfig, ranks: int, first: int) -> dict[str, Any]:
    """Each server gets devices of its own, or half of the cores, unless it was given its share."""
    from halimede.runner.loading.defaults import accelerator

    replicas = range(first, first + ranks * config.data_parallel_size, ranks)
    if accelerator(config):
        shares: dict[str, Any] = {
            "device_ids": ";".join("".join(f"{at + n}," for n in range(ranks)) for at in replicas)
        }
    else:
        shares = {"threads": max(cpu_count() // (2 * ranks * len(replicas)), 1)}
    return {name: value for name, value in shares.items() if name not in config.model_fields_set}


def _transfer(config: EngineConfig, role: str) -> str:
    given = config.kv_transfer_config or {}
    extra = given.get("kv_connector_extra_config", {})
    extra = {"bootstrap_port": 0} | extra if isinstance(extra, dict) else extra
    settings = {"kv_connector": "MooncakeConnector", **given, "kv_role": role, "kv_connector_extra_config": extra}
    return json.dumps(settings)
