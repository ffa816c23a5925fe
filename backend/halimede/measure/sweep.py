"""Latency, throughput and memory of one engine or server, over a grid of concurrency and lengths."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from prettytable import PrettyTable

from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.measure.endpoints import connect
from halimede.measure.endpoints.base import Endpoint
from halimede.measure.endpoints.local import LocalEndpoint
from halimede.measure.endpoints.openai import is_http
from halimede.measure.goodput import Targets, goodput, highest_rate
from halimede.measure.load import Run, run_load
from halimede.measure.machine import PeakMemory, family, listener
from halimede.measure.prompts import random_requests
from halimede.measure.report import problems
from halimede.measure.roofline import ModelCost, shares

Row = dict[str, Any]

# Heading, key in a row, and format.
_COLUMNS = [
    ("streams", "concurrency", "d"),
    ("in", "input_len", "d"),
    ("out", "output_len", "d"),
    ("first token ms", "first_token_ms", ".1f"),
    ("p99", "first_token_p99_ms", ".1f"),
    ("per token ms", "per_token_ms", ".2f"),
    ("p99 ", "per_token_p99_ms", ".2f"),
    ("token/s", "tokens_per_second", ".1f"),
    ("met", "met_share", ".0%"),
    ("good req/s", "goodput", ".2f"),
    ("highest req/s", "highest_rate", ".2f"),
    ("peak MB", "peak_memory_mb", ".0f"),
    ("cached", "cached_share", ".0%"),
    ("accepted", "accepted_share", ".0%"),
    ("bandwidth", "bandwidth_share", ".0%"),
    ("FLOPs", "flop_share", ".0%"),
    ("of limit", "limit_share", ".0%"),
]
_WITH_TARGETS = ("met_share", "goodput", "highest_rate")
_RATE_REQUESTS = 32  # at least, in each run at a rate


@dataclass
class Subject:
    """What is measured. All but the first two fields are None where they cannot be known."""

    endpoint: Endpoint
    model: str
    vocab_size: int | None = None
    settings: Mapping[str, Any] | None = None
    cost: ModelCost | None = None  # only if it runs on this machine's CPU
    pid: int | None = None


def start_subject(config: EngineConfig) -> Subject:
    return _described(LocalEndpoint(config), os.getpid())


def connect_subject(url: str, name: str | None, api_key: str | None) -> Subject:
    pid = _local_server(url if is_http(url) else "//" + url.removeprefix("grpc://"))
    return _described(connect(url, name, api_key, 1800), pid)


def _described(endpoint: Endpoint, pid: int | None) -> Subject:
    if (told := endpoint.description) is None:
        return Subject(endpoint, endpoint.model, pid=pid)
    settings, config = told["settings"], told["config"].get("text_config") or told["config"]
    cost = ModelCost.of(config, settings, on_cpu=True) if pid and _on_cpu(settings) else None
    return Subject(endpoint, told["model"], told["vocab_size"], settings, cost, pid)


def sweep(
    subject: Subject,
    grid: Sequence[Sequence[int]],
    requests_per_stream: int,
    warmup: bool,
    timeout: float,
    prompts: Sequence[str] = (),
    targets: Targets | None = None,
) -> Iterator[Row]:
    """A row for each point of the grid of concurrency, input length and output length.

    With `prompts`, each point takes the next of them, and its input length is their mean. With `targets`, the last row
    of each pair of lengths has the highest rate that meets them.
    """
    texts = itertools.cycle(prompts)
    concurrencies, input_lens, output_lens = grid

    def load(input_len: int, output_len: int, count: int, streams: int, rate: float | None = None) -> Run:
        requests = random_requests(count, input_len, output_len, subject.vocab_size)
        if prompts:
            requests = [replace(request, prompt=_prompt(subject, next(texts))) for request in requests]
        run = run_load(subject.endpoint, requests, streams, rate=rate, timeout=timeout)
        if len(run.traces) < run.total:
            raise KeyboardInterrupt
        return run

    capacity = 0.0  # the most requests a second at these lengths
    for input_len, output_len, (place, streams) in itertools.product(input_lens, output_lens, enumerate(concurrencies)):
        at_lengths = partial(load, input_len, output_len)
        if warmup:
            requests = random_requests(streams, min(input_len, 16), min(output_len, 4), subject.vocab_size)
            if len(run_load(subject.endpoint, requests, streams, timeout=timeout).traces) < streams:
                raise KeyboardInterrupt
        with PeakMemory(family(subject.pid) if subject.pid else []) as peak:
            run = at_lengths(streams * requests_per_stream, streams)
        row: Row = {"concurrency": streams, "input_len": input_len, "output_len": output_len}
        if prompts:
            row |= {"input_len": round(np.mean(run.values("InputTokens") or [0])), "dataset": True}
        for key, metric in (("first_token", "FirstTokenTime"), ("per_token", "DecodeTime")):
            values = np.array(run.values(metric)) * 1000
            row[f"{key}_ms"], row[f"{key}_p99_ms"] = np.percentile(values, [50, 99]) if values.size else (None, None)
        row |= {
            "requests": run.total,
            "seconds": run.elapsed,
            "tokens_per_second": run.token_rate,
            "peak_memory_mb": peak.bytes / 1e6 or None,
            "cached_share": run.cached_share,
            "accepted_share": run.accepted_share,
            "problems": problems(run),
        }
        if targets:
            row |= goodput(run, targets)
            capacity = max(capacity * bool(place), len(run.returned) / run.elapsed)
            if capacity and place == len(concurrencies) - 1:
                count = max(max(concurrencies) * requests_per_stream, _RATE_REQUESTS)
                row["highest_rate"] = highest_rate(partial(at_lengths, count, count), capacity, targets)
        yield row


def _prompt(subject: Subject, text: str) -> str | list[int]:
    return text if subject.vocab_size is None else subject.endpoint.tokenize(text)


def add_shares(subject: Subject, rows: Sequence[Row]) -> dict[str, float] | None:
    """Measure this machine's limits, if the subject runs on them, and give each row its share."""
    if subject.cost is None:
        return None
    from halimede.measure.cpu_limits import measure_limits

    limits = measure_limits(cpu_count())
    for row in rows:
        if not row["problems"]:
            streams, lengths = row["concurrency"], (row["input_len"], row["output_len"])
            row |= shares(subject.cost.steps(streams, *lengths), limits, row["seconds"] * streams / row["requests"])
    return {"bytes_per_second": limits[0], "flops_per_second": limits[1]}


def sweep_table(rows: Sequence[Row]) -> PrettyTable:
    columns = [column for column in _COLUMNS if column[1] not in _WITH_TARGETS or "goodput" in rows[0]]
    table = PrettyTable([heading for heading, _, _ in columns], align="r")
    for row in rows:
        table.add_row(["-" if row.get(key) is None else format(row[key], style) for _, key, style in columns])
    return table


def plot_sweep(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure  # takes half a second, which only a plot should pay

    panels = {
        "tokens_per_second": "Output tokens per second",
        "first_token_ms": "First token, ms (median)",
        "per_token_ms": "Per token, ms (median)",
        "peak_memory_mb": "Peak memory, MB",
    }
    if "goodput" in rows[0]:
        panels["goodput"] = "Requests per second within the targets (dashed: the highest rate)"
        panels["met_share"] = "Share of requests within the targets"
    figure = Figure(figsize=(11, 1.75 * len(panels)), layout="constrained")
    streams = sorted({row["concurrency"] for row in rows})
    for axes, (key, title) in zip(figure.subplots(len(panels) // 2, 2).flat, panels.items(), strict=True):
        for label, group in itertools.groupby(rows, _series):
            own = list(group)
            points = sorted((row["concurrency"], np.nan if row[key] is None else row[key]) for row in own)
            (line,) = axes.plot(*zip(*points, strict=True), marker="o", label=label)
            if key == "goodput" and "highest_rate" in own[-1]:
                axes.axhline(own[-1]["highest_rate"], color=line.get_color(), linestyle="dashed")
        axes.axhline(0, linewidth=0)  # so that the margin above a flat line is a share of its height
        axes.set_xlim(streams[0] / 1.2, streams[-1] * 1.2)  # a panel may have no point to take them from
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="streams", xticks=streams, xticklabels=streams, ylim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=110)


def _on_cpu(settings: Mapping[str, Any]) -> bool:
    if settings.get("device", "auto") != "auto":
        return settings["device"] == "cpu"
    import torch

    return not torch.accelerator.is_available()


def _local_server(url: str) -> int | None:
    address = urlsplit(url)
    is_local = address.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    return listener(address.port) if is_local and address.port else None


def _series(row: Row) -> str:
    prompts = "the dataset" if row.get("dataset") else row["input_len"]
    return f"{prompts} in, {row['output_len']} out"
