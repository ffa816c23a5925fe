"""halimede run-batch: answer a file of OpenAI batch requests, in this process."""

import argparse
import asyncio
from contextlib import closing
from pathlib import Path

from loguru import logger
from tqdm import tqdm

from halimede.cli.guards import interrupt_on_termination
from halimede.cli.launch_line import add_launch_flags, launch_config
from halimede.config import extras
from halimede.config.text import add_encoding_flag
from halimede.measure.commands import output_file
from halimede.protocol.errors import LoadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, help="JSON lines of custom_id, method, url and body")
    add("-o", "--output-file", required=True, type=output_file, help="the results; a run goes on from those it holds")
    add("--overwrite", action="store_true", help="start afresh, whatever the output file holds")
    add(
        "--same-model", action="store_true", help="go on from version 0.2's results, though the model's files are newer"
    )
    add_launch_flags(parser, serves=False)
    add_encoding_flag(add, "the input file")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 only if no request was answered."""
    extras.require("engine")

    from halimede.llm.assemble import check_settings, start_engine
    from halimede.serving.batch.lines import read_lines
    from halimede.serving.batch.origin import find_origin
    from halimede.serving.batch.results import read_results, write_results
    from halimede.serving.batch.run import run_lines
    from halimede.serving.gateway.app import create_app
    from halimede.serving.gateway.local import LocalClient
    from halimede.serving.gateway.settings import GatewaySettings

    if "://" in args.input_file:
        raise LoadError("--input-file: must be a file on this machine; download it first")
    config, source, output = launch_config(args, serves=False), Path(args.input_file).expanduser(), args.output_file
    lines = read_lines(source, args.encoding)
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise LoadError(f"--output-file: {output} must be a plain file, and not the input")
    check_settings(config)
    origin = find_origin(config)
    for line in lines:
        line.identify(origin)
    results = {} if args.overwrite else read_results(output, lines, 0 if args.same_model else origin.changed_at)
    if "scheduling_policy" not in config.model_fields_set:  # all the requests are one caller's
        config = config.model_copy(update={"scheduling_policy": "priority"})
    if len(results) < len(lines):
        streams = min(config.max_queue_size, 2 * config.max_num_seqs * config.data_parallel_size)
        with interrupt_on_termination(), closing(start_engine(config)) as engine:
            app = create_app(LocalClient(engine), GatewaySettings(unlogged=None))
            write_results(output, lines, results)
            with tqdm(total=len(lines), initial=len(results), unit="req") as bar:
                asyncio.run(run_lines(app, lines, results, output, streams, bar.update))
    write_results(output, lines, results)
    failed = sum(result["error"] is not None for result in results.values())
    logger.info("{} has {} answers and {} errors", output, len(results) - failed, failed)
    return int(failed == len(results))
