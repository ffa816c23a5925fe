"""halimede serve: a model behind Triton and the OpenAI gateway."""

import argparse
import os
from pathlib import Path

from halimede.cli.guards import refuse
from halimede.cli.launch_line import TLS_FLAGS, TRITON_FLAGS, add_launch_flags, add_tensorrt_flag, launch_config
from halimede.cli.revision import LaunchLine
from halimede.cli.words import plain_words, without_typed_lists
from halimede.config import extras
from halimede.config.engine import EngineConfig
from halimede.config.flags import model_name
from halimede.config.vllm import ARGUMENTS
from halimede.protocol.errors import LoadError
from halimede.serving.gateway.settings import GatewaySettings, admin_key, api_keys, checked_tls
from halimede.serving.gateway.tenants import Tenants
from halimede.serving.triton import programs

_ABOVE_INFO = ("warning", "error", "critical")  # the access log's level
_NEVER_SECONDS = 1e7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--no-triton", action="store_true", help="run the engine in this process")
    where.add_argument("--triton-url", metavar="HOST:PORT", help="run only the gateway, in front of this gRPC address")
    parser.add_argument(
        "--card", help="take flags from a profile (see `halimede cards`) or a YAML file; typed ones win"
    )
    add_tensorrt_flag(parser)
    add_launch_flags(parser, serves=True)


def with_card(parser: argparse.ArgumentParser, argv: list[str]) -> list[str]:
    """The arguments, after those of --card's profile, whose variables are set in this process."""
    args = parser.parse_args(argv)
    if args.card is None:
        return argv

    from loguru import logger

    from halimede.config.cards import find_card

    try:
        card = find_card(args.card, args.encoding)
    except LoadError as error:
        parser.exit(1, f"halimede serve: {error}\n")
    if card.idle:
        logger.info("These keys of {} have no effect: {}", args.card, ", ".join(card.idle))
    launch = card.serving()
    os.environ.update(launch.env)
    typed_model = args.model or args.model_argument
    # Without a model beside them, the last of a flag's several values would be taken for one.
    model = [f"--model={name}"] if (name := typed_model or launch.model) else []
    words = plain_words([*model, *without_typed_lists(launch.flags, argv, parser)], parser)
    if typed_model:
        words.remove(model[0])
    return [*words, *argv]


def run(args: argparse.Namespace) -> int:
    engine_will_do = args.no_triton or args.node_rank not in (None, "0") or programs.find("tritonserver")
    extras.require("gateway" if args.triton_url else "engine" if engine_will_do else "server")

    from halimede.serving.launcher import launch

    if args.no_triton or args.triton_url:
        refuse(args, (*TRITON_FLAGS, "tensorrt_llm"), "this command starts no Triton")
    front = _gateway_settings(args)
    if args.triton_url:
        own = ("model", "shutdown_timeout", "disable_log_requests", "enable_auto_tool_choice", "uvicorn_log_level")
        engine_flags = [name for name in (*EngineConfig.model_fields, *ARGUMENTS) if name not in own]
        refuse(args, engine_flags, "with --triton-url, the engine's settings are those of that server")
        given = {} if args.shutdown_timeout is None else {"shutdown_timeout": args.shutdown_timeout}
        timeout = EngineConfig(model=args.triton_url, **given).shutdown_timeout
        launch.serve_gateway_alone(front, args.triton_url, model_name(args), timeout)
        return 0

    config = launch_config(args)
    if config.node_rank:
        from halimede.workers.node import serve_node

        return serve_node(config)
    if args.no_triton:
        launch.serve_in_process(front, config, LaunchLine(args).revise)
    else:
        ports = launch.TritonPorts(args.triton_host or "127.0.0.1", args.grpc_port, args.http_port, args.metrics_port)
        flags = [*_tracing(args.otlp_traces_endpoint), *(args.triton_arg or [])]
        launch.serve_through_triton(front, config, ports, flags, args.tensorrt_llm, LaunchLine(args).revise)
    return 0


def _gateway_settings(args: argparse.Namespace) -> GatewaySettings:
    cors = {"allow_origins": args.allowed_origins, "allow_credentials": bool(args.allow_credentials)}
    cors["allow_methods"] = ["*"] if args.allowed_methods is None else args.allowed_methods
    cors["allow_headers"] = ["*"] if args.allowed_headers is None else args.allowed_headers
    if args.allowed_origins is None:
        refuse(args, ("allowed_methods", "allowed_headers", "allow_credentials"), "needs --allowed-origins")
    unlogged = [path.strip() for path in (args.disable_access_log_for_endpoints or "").split(",")]
    if args.tenants is not None:
        Tenants(api_keys(args.api_key), Path(args.tenants).expanduser())  # so that a wrong file stops the start early
    if args.otlp_traces_endpoint is not None and not args.otlp_traces_endpoint.startswith(("http://", "https://")):
        raise LoadError("--otlp-traces-endpoint: spans are exported over HTTP, as in http://HOST:4318/v1/traces")
    store_mib = GatewaySettings.store_bytes / 2**20 if args.response_store_mib is None else args.response_store_mib
    return GatewaySettings(
        args.host,
        args.port,
        keys := api_keys(args.api_key),
        admin_key(args.admin_key, bool(keys or args.tenants)),
        None if args.tenants is None else Path(args.tenants).expanduser(),
        share_prefix_cache=bool(args.share_prefix_cache),
        root_path=(args.root_path or "").rstrip("/"),
        cors=cors if args.allowed_origins else None,
        tls=checked_tls({name: value for name in TLS_FLAGS if (value := getattr(args, name)) is not None}),
        unlogged=None if args.disable_uvicorn_access_log or args.uvicorn_log_level in _ABOVE_INFO else unlogged,
        backend_logs_ids=not args.disable_log_requests,
        store_bytes=int(store_mib * 2**20),
        store_seconds=3600 * args.response_store_hours if args.response_store_hours else GatewaySettings.store_seconds,
        traces_endpoint=args.otlp_traces_endpoint,
        keep_alive_seconds=_keep_alive(args.sse_keep_alive_interval),
        tokens_as_ids=bool(args.return_tokens_as_token_ids),
    )


def _keep_alive(given: float | None) -> float:
    if given is None:
        return GatewaySettings.keep_alive_seconds
    return max(given, 0.01) if given else _NEVER_SECONDS


def _tracing(endpoint: str | None) -> list[str]:
    """With a rate of 0, Triton traces only the requests that bring a traceparent."""
    if endpoint is None:
        return []
    settings = ("mode=opentelemetry", f"opentelemetry,url={endpoint}", "level=TIMESTAMPS", "rate=0", "count=-1")
    return [f"--trace-config={setting}" for setting in settings]
