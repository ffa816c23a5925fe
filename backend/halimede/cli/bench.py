"""halimede bench: a sweep of one engine or server, or with --compare the project's comparison with its peers."""

import argparse
import json
import math
import os
import sys
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from halimede.cli import compare
from halimede.cli.guards import interrupt_on_termination, refuse
from halimede.config.engine import EngineConfig
from halimede.config.flags import add_engine_flags, engine_config
from halimede.measure import sweep
from halimede.measure.commands import number, output_file, plot_file
from halimede.measure.datasets import find_dataset, read_prompts
from halimede.measure.goodput import target
from halimede.measure.machine import describe_machine
from halimede.protocol.errors import LoadError

_SWEEP_FLAGS: tuple[str, ...] = (
    "url",
    "name",
    "api_key",
    "concurrency",
    "input_len",
    "output_len",
    "requests_per_stream",
    "timeout",
    "goodput",
)
_ENGINE_FLAGS = tuple(name for name in EngineConfig.model_fields if name != "model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument_group("results").add_argument
    add("--output", type=output_file, help="the JSON file (default: bench.json, or results/compare.json)")
    add("--plot", type=plot_file, help="the picture (default: beside the JSON file, as .png)")

    add = parser.add_argument_group("the sweep").add_argument
    add("--url", help="measure a running server: Triton's gRPC host:port, or an OpenAI-compatible http(s):// URL")
    add("--name", help="the model's name on that server (default: ask it)")
    add("--api-key", help="for an http(s) URL (default: HALIMEDE_API_KEY)")
    add("--concurrency", "--batch-size", type=_counts, metavar="N,N", help="streams (default: 1,8,32)")
    add("--input-len", type=_counts, metavar="N,N", help="prompt tokens (default: 64,256)")
    add("--output-len", type=_counts, metavar="N,N", help="output tokens (default: 128)")
    add("--requests-per-stream", type=number(int), metavar="N", help="one after another (default: 1)")
    add("--timeout", type=number(float), help="seconds after which a request fails (default: 1800)")
    add("--goodput", type=target, nargs="+", metavar="NAME:MS", help="latency targets, of ttft, tpot and e2el")
    add("--warmup", action="store_true", help="make a short untimed run before each point")
    compare.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.compare is not None:
        refuse(args, _SWEEP_FLAGS + _ENGINE_FLAGS, "the comparison's settings are fixed")
        if args.warmup:
            raise LoadError("--warmup: the comparison's settings are fixed")
        return compare.run(args)
    refuse(args, compare.FLAGS, "needs --compare")
    refuse(
        args,
        ["input_len"] if args.dataset else ["encoding"],
        "--dataset has its own" if args.dataset else "needs --dataset",
    )
    if args.dataset and args.output and args.output.resolve() == args.dataset.expanduser().resolve():
        raise LoadError(f"--output: {args.output} is the dataset")
    prompts = read_prompts(find_dataset(args.dataset.expanduser()), args.encoding) if args.dataset else []
    if args.url:
        refuse(args, (*_ENGINE_FLAGS, "model", "model_argument"), "the server at --url has its own; see --name")
        subject = sweep.connect_subject(args.url, args.name, args.api_key or os.environ.get("HALIMEDE_API_KEY"))
    else:
        refuse(args, ("name", "api_key"), "needs --url")
        subject = sweep.start_subject(engine_config(args))
    with interrupt_on_termination(), closing(subject.endpoint):
        return _sweep(args, subject, prompts)


def _sweep(args: argparse.Namespace, subject: sweep.Subject, prompts: list[str]) -> int:
    grid = args.concurrency or [1, 8, 32], [16] if prompts else args.input_len or [64, 256], args.output_len or [128]
    output = args.output or Path("bench.json")
    rows: list[sweep.Row] = []
    limits, targets = None, dict(args.goodput or ())
    try:
        points = sweep.sweep(
            subject, grid, args.requests_per_stream or 1, args.warmup, args.timeout or 1800, prompts, targets
        )
        rows.extend(tqdm(points, total=math.prod(map(len, grid)), unit="point"))
        limits = sweep.add_shares(subject, rows)  # last, so that its buffers stay out of the peak memory
    finally:
        if rows:
            about = {"machine": describe_machine(), "model": subject.model, "settings": subject.settings}
            document = {"version": 1, **about, "warmup": args.warmup, "limits": limits, "rows": rows}
            document |= {"targets": targets} if targets else {}
            output.write_text(json.dumps(document, indent=1) + "\n")
            print(sweep.sweep_table(rows))
            sweep.plot_sweep(rows, args.plot or output.with_suffix(".png"))
    if limits:
        bandwidth, flop_rate = limits["bytes_per_second"] / 1e9, limits["flops_per_second"] / 1e9
        print(f"This machine reads {bandwidth:.1f} GB/s and does {flop_rate:.0f} GFLOP/s in float32.")
    for row in rows:
        for problem in row["problems"]:
            print(f"{row['concurrency']} streams, {row['input_len']} in: {problem}", file=sys.stderr)
    return int(any(row["problems"] for row in rows))


def _counts(text: str) -> list[int]:
    return [number(int)(part) for part in text.split(",")]
