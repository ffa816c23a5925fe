"""halimede upgrade: moves a running server to another checkpoint or other settings."""

import argparse
import os

from halimede.cli.launch_line import address, port
from halimede.config.hub import absolute_name
from halimede.serving.launcher.upgrade import ask_to_upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--host HOST] [--port PORT] [--replace] [MODEL] [flags of `halimede serve`]"
    parser.epilog = "With no model and no flags, the server reads its folder and its --config file again."
    host = os.environ.get("HALIMEDE_HOST") or "127.0.0.1"
    parser.add_argument("--host", type=address, default=host, help="as the server was given it")
    parser.add_argument("--port", type=port, default=8000, help="the same (default: 8000)")
    parser.add_argument("--replace", action="store_true", help="drop the engine's flags that are not given again")


def run(args: argparse.Namespace) -> int:
    words = [_from_anywhere(word) for word in args.others]
    for report in ask_to_upgrade(args.host, args.port, words, args.replace):
        print(report, flush=True)
    return 0


def _from_anywhere(word: str) -> str:
    """The server has its own working folder, so a path that is plainly one is made absolute."""
    head, equals, path = word.rpartition("=")
    return head + equals + absolute_name(path) if "/" in path or path.startswith(".") else word
