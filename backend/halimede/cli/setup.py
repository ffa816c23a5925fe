"""halimede setup: supply Triton's programs in this Python environment."""

import argparse

from halimede.serving.triton import programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="supply them even if the machine has its own")


def run(args: argparse.Namespace) -> int:
    print("tritonserver:", programs.supply_server(args.force))
    print("perf_analyzer:", programs.supply_perf_analyzer(args.force) or "none is available for this machine")
    return 0
