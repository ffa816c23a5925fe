"""The flags of a `vllm serve` line, which `serve`, `repository` and `run-batch` all take."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from halimede.config import vllm
from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.config.text import add_encoding_flag, read_text, reading
from halimede.measure.commands import number
from halimede.processing.replies.formats import check_parser_names

TRITON_FLAGS = ("grpc_port", "http_port", "metrics_port", "triton_host", "triton_arg")
TLS_FLAGS = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
GATEWAY_FLAGS = (
    *("host", "port", "api_key", "root_path", "disable_uvicorn_access_log", "disable_access_log_for_endpoints"),
    *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials", "disable_log_requests", *TLS_FLAGS),
    *("share_prefix_cache", "uvicorn_log_level", "tenants", "response_store_mib", "response_store_hours"),
    *("otlp_traces_endpoint", "admin_key", "return_tokens_as_token_ids", "sse_keep_alive_interval"),
)


def add_launch_flags(parser: argparse.ArgumentParser, serves: bool) -> None:
    """A command that serves nothing takes the gateway's flags too, but leaves them out of its help."""
    parser.allow_abbrev = True
    for name, argument in vllm.ARGUMENTS.items():
        flags = ["--" + name.replace("_", "-"), *(flag for flag, own in vllm.SHORT_FLAGS.items() if own == name)]
        if argument.takes == "switch":
            parser.add_argument(*flags, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        else:
            parser.add_argument(*flags, nargs="+" if argument.takes == "list" else None, help=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", help="take flags from a YAML file; typed ones win")
    add_encoding_flag(parser.add_argument, "the files of --config, --card and --chat-template")
    before = set(parser._actions)
    _add_gateway_flags(parser)
    _add_triton_flags(parser)
    for action in () if serves else set(parser._actions) - before:
        action.help, action.default = argparse.SUPPRESS, None
    add_engine_flags(parser)


def _add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the gateway").add_argument
    host = os.environ.get("HALIMEDE_HOST") or "127.0.0.1"
    add("--host", type=address, default=host, help="its address (default: $HALIMEDE_HOST, else 127.0.0.1)")
    add("--port", type=port, default=8000, help="its port (default: 8000)")
    add("--api-key", action="append", help="a key that clients may send (default: $HALIMEDE_API_KEY or $VLLM_API_KEY)")
    add("--admin-key", help="the key for the routes of --enable-rollout-api (default: $HALIMEDE_ADMIN_KEY)")
    add("--tenants", metavar="FILE", help="keys with names and limits, in YAML; it is read again when it changes")
    add(
        "--response-store-mib",
        type=number(float, inclusive=True),
        metavar="N",
        help="memory for stored responses; 0 stores none (default: 256)",
    )
    add(
        "--response-store-hours",
        type=number(float),
        metavar="N",
        help="how long one is kept after its last use (default: 24)",
    )
    add(
        "--share-prefix-cache",
        action=argparse.BooleanOptionalAction,
        help="let callers with different keys reuse each other's prompts, and so learn what the others have sent",
    )
    add("--return-tokens-as-token-ids", action=argparse.BooleanOptionalAction, help="write token_id:N in logprobs")
    add(
        "--sse-keep-alive-interval",
        type=number(float, inclusive=True),
        metavar="N",
        help="seconds of silence after which a stream gets a keep-alive; 0 sends none (default: 5)",
    )
    add("--root-path", metavar="PATH", help="the prefix under which a proxy serves it")
    add("--ssl-certfile", metavar="FILE", help="speak TLS, with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="the certificate's key, if it is apart")
    add("--ssl-ca-certs", metavar="FILE", help="the authorities of clients' certificates")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2 requires a certificate of each client")
    add("--ssl-ciphers", metavar="LIST", help="in OpenSSL's notation")
    for name, default in (("origins", "none"), ("methods", "all"), ("headers", "all")):
        add(f"--allowed-{name}", type=json_list, metavar="JSON", help=f"for CORS, as in '[\"*\"]' (default: {default})")
    add("--allow-credentials", action=argparse.BooleanOptionalAction, help="for CORS")
    add("--disable-uvicorn-access-log", action=argparse.BooleanOptionalAction, help="write no access log")
    levels = ("trace", "debug", "info", "warning", "error", "critical")
    add("--uvicorn-log-level", choices=levels, help="above info, write no access log")
    add("--disable-access-log-for-endpoints", metavar="PATH,PATH", help="leave these routes out of it")
    add("--disable-log-requests", action="store_true", help="keep callers' request ids out of the backend's log")
    add("--otlp-traces-endpoint", metavar="URL", help="an OpenTelemetry collector, as in http://HOST:4318/v1/traces")
    add("--enable-auto-tool-choice", action="store_true", help=argparse.SUPPRESS)


def _add_triton_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Triton, whose ports ask for no key").add_argument
    for name, default in (("grpc", 8001), ("http", 8003), ("metrics", 8002)):
        add(f"--{name}-port", type=port, help=f"default: {default}, or a free one if that is busy")
    add("--triton-host", help="the address of those ports (default: 127.0.0.1)")
    add("--triton-arg", action="append", metavar="ARG", help="passed on, as in --triton-arg=--log-info=true")


def add_tensorrt_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tensorrt-llm",
        choices=("batched", "llmapi"),
        help="add the models that TensorRT-LLM's clients call: ensemble and tensorrt_llm, or the newer tensorrt_llm",
    )


def launch_config(args: argparse.Namespace, serves: bool = True) -> EngineConfig:
    """The engine's settings. One line says which flags have no effect. Raises LoadError."""
    used = GATEWAY_FLAGS + TRITON_FLAGS
    given = {name: getattr(args, name) for name in vllm.ARGUMENTS if name not in used}
    given["enable_auto_tool_choice"] = args.enable_auto_tool_choice or None
    idle: list[str] = [] if serves else [name for name in used if getattr(args, name) is not None]
    config = engine_config(args, given, idle)
    check_parser_names(config)
    if args.encoding and "input_file" not in args and config.chat_template and "{" not in config.chat_template:
        with reading(file := Path(config.chat_template).expanduser()):
            config = config.model_copy(update={"chat_template": read_text(file, args.encoding)})
    say_idle(idle)
    return config


def say_idle(names: Sequence[str]) -> None:
    if names:
        flags = (f"--{flag.replace('_', '-')}{space}{rest}" for flag, space, rest in (n.partition(" ") for n in names))
        logger.info("These flags have no effect here: {}", ", ".join(flags))


def address(text: str) -> str:
    if not text.strip():  # which the system would take for every interface
        raise argparse.ArgumentTypeError("is empty; give an address, such as 127.0.0.1, or 0.0.0.0 for all")
    return text


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def json_list(text: str) -> list[str]:
    values = json.loads(text)
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError(text)
    return values
