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
from halimede.measure.commands import add_encoding_flag, output_file
from halimede.protocol.errors import LoadError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input-file", required=True, help="JSON lines of custom_id, method, url and body")
    add("-o", "--output-file", required=True, type=output_file, help="the results; a run goes on from those it holds")
    add("--overwrite", action="store_true", help="start afresh, whatever the output file holds")
    add_encoding_flag(add)
    add_launch_flags(parser, serves=False)


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 only if no request was answered."""
    extras.require("engine")

    from halimede.llm.assemble import start_engine
    from halimede.serving import batch
    from halimede.serving.gateway.app import create_app
    from halimede.serving.gateway.local import LocalClient
    from halimede.serving.gateway.settings import GatewaySettings

    if "://" in args.input_file:
        raise LoadError("--input-file: must be a file on this machine; download it first")
    config, source, output = launch_config(args, serves=False), Path(args.input_file).expanduser(), args.output_file
    lines = batch.read_lines(source, config.model_dump_json(exclude_unset=True), args.encoding)
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise LoadError(f"--output-file: {output} must be a plain file, and not the input")
    results = {} if args.overwrite else batch.read_results(output, lines)
    if len(results) < len(lines):
        streams = min(config.max_queue_size, 2 * config.max_num_seqs * config.data_parallel_size)
        with interrupt_on_termination(), closing(start_engine(config)) as engine:
            app = create_app(LocalClient(engine), GatewaySettings(unlogged=None))
            batch.write_results(output, lines, results)
            with tqdm(total=len(lines), initial=len(results), unit="req") as bar:
                asyncio.run(batch.run_lines(app, lines, results, output, streams, bar.update))
    batch.write_results(output, lines, results)
    failed = sum(result["error"] is not None for result in results.values())
    logger.info("{} has {} answers and {} errors", output, len(results) - failed, failed)
    return int(failed == len(results))
