"""halimede serve: a model behind Triton and the OpenAI gateway."""

import argparse
import os

from halimede.cli.guards import refuse
from halimede.config import extras
from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config, model_name
from halimede.protocol.errors import LoadError
from halimede.serving.triton import programs

_TRITON_FLAGS = ("grpc_port", "http_port", "metrics_port", "triton_host", "triton_arg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    gateway = parser.add_argument_group("the OpenAI gateway")
    host = os.environ.get("HALIMEDE_HOST") or "127.0.0.1"
    gateway.add_argument("--host", default=host, help="its address (default: $HALIMEDE_HOST, else 127.0.0.1)")
    gateway.add_argument("--port", type=port, default=8000, help="its port (default: 8000)")
    gateway.add_argument(
        "--api-key", action="append", help="a key that clients may send (default: $HALIMEDE_API_KEY or $VLLM_API_KEY)"
    )
    where = gateway.add_mutually_exclusive_group()
    where.add_argument("--no-triton", action="store_true", help="run the engine in this process")
    where.add_argument("--triton-url", metavar="HOST:PORT", help="run only the gateway, in front of this gRPC address")

    triton = parser.add_argument_group("Triton, whose ports ask for no key")
    for name, default in (("grpc", 8001), ("http", 8003), ("metrics", 8002)):
        triton.add_argument(f"--{name}-port", type=port, help=f"default: {default}, or a free one if that is busy")
    triton.add_argument("--triton-host", help="the address of those ports (default: 127.0.0.1)")
    triton.add_argument(
        "--triton-arg", action="append", metavar="ARG", help="passed on, as in --triton-arg=--log-info=true"
    )
    parser.add_argument(
        "--card", help="take flags from a profile (see `halimede cards`) or a YAML file; typed ones win"
    )
    add_engine_flags(parser)
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help="vLLM's; it is always on")
    parser.add_argument("--disable-log-requests", action="store_true", help="vLLM's; requests are never logged")


def with_card(parser: argparse.ArgumentParser, argv: list[str]) -> list[str]:
    """The arguments, after those of --card's profile, whose variables are set in this process."""
    args = parser.parse_args(argv)
    if args.card is None:
        return argv

    from loguru import logger

    from halimede.cli import hyphenated
    from halimede.config.cards import find_card

    try:
        card = find_card(args.card)
    except LoadError as error:
        parser.exit(1, f"halimede serve: {error}\n")
    if card.idle:
        logger.info("These keys of {} have no effect: {}", args.card, ", ".join(card.idle))
    launch = card.serving()
    os.environ.update(launch.env)
    model = [f"--model={launch.model}"] if launch.model and not (args.model or args.model_argument) else []
    return [*model, *(hyphenated(flag, parser) for flag in launch.flags), *argv]


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def run(args: argparse.Namespace) -> int:
    engine_will_do = args.no_triton or args.node_rank not in (None, "0") or programs.find("tritonserver")
    extras.require("gateway" if args.triton_url else "engine" if engine_will_do else "server")

    from halimede.serving.gateway.server import api_keys
    from halimede.serving.launcher import launch

    if args.no_triton or args.triton_url:
        refuse(args, _TRITON_FLAGS, "this command starts no Triton")
    front = launch.GatewaySettings(args.host, args.port, api_keys(args.api_key))
    if args.triton_url:
        engine_flags = [name for name in EngineConfig.model_fields if name not in ("model", "shutdown_timeout")]
        refuse(args, engine_flags, "with --triton-url, the engine's settings are those of that server")
        given = {} if args.shutdown_timeout is None else {"shutdown_timeout": args.shutdown_timeout}
        drain_seconds = EngineConfig(model=args.triton_url, **given).shutdown_timeout
        launch.serve_gateway_alone(front, args.triton_url, model_name(args), drain_seconds)
        return 0

    config = engine_config(args)
    if config.node_rank:
        from halimede.workers.node import serve_node

        return serve_node(config)
    if args.no_triton:
        launch.serve_in_process(front, config)
    else:
        ports = launch.TritonPorts(args.triton_host or "127.0.0.1", args.grpc_port, args.http_port, args.metrics_port)
        launch.serve_through_triton(front, config, ports, args.triton_arg or [])
    return 0
