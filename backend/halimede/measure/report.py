"""A load run as two tables, a trace file and plots."""

import json
from collections import Counter
from datetime import datetime
from pathlib import Path

import numpy as np
from prettytable import PrettyTable

from halimede.measure.load import Run

# Each metric's unit in the table, and the factor that takes its value in the trace there.
_UNITS = {
    "FirstTokenTime": (" ms", 1000),
    "DecodeTime": (" ms", 1000),
    "MaxDecodeTime": (" ms", 1000),
    "GenerateTime": (" ms", 1000),
    "InputCharacters": ("", 1),
    "InputTokens": ("", 1),
    "GeneratedTokens": ("", 1),
    "GenerateTokenSpeed": (" token/s", 1),
}


def request_table(run: Run) -> PrettyTable:
    import pandas as pd  # takes half a second, which only a report should pay

    metrics = pd.DataFrame([trace.metrics() for trace in run.returned], columns=list(_UNITS), dtype=float)
    table = PrettyTable(["METRICS", "AVG", "P75", "P99", "MAX", "N"], align="r")
    table.align["METRICS"] = "l"
    for name, figures in metrics.describe(percentiles=[0.75, 0.99]).items():
        (unit, factor), count = _UNITS[str(name)], int(figures["count"])
        cells = [f"{value * factor:.2f}{unit}" if count else "-" for value in figures[["mean", "75%", "99%", "max"]]]
        table.add_row([name, *cells, count])
    return table


def summary_table(run: Run, source: str, language: str | None = None) -> PrettyTable:
    returned, durations = run.returned, run.values("GenerateTime")
    rows = {
        "Current Time": datetime.now().strftime("%Y-%m-%d %H:%M:%S"),
        "Data Source": printable(f"{source} ({language})" if language else source),
        "NonEmpty": sum(trace.tokens > 0 for trace in returned),
        "Returned": len(returned),
        "Total": run.total,
        "Concurrency": run.concurrency,
        "Time Elapsed": f"{run.elapsed:.3f} s",
        "Throughput": f"{len(returned) / run.elapsed:.3f} req/s",
        "JCT": f"{np.mean(durations):.3f} s" if durations else "-",
        "GenerateSpeed": f"{run.token_rate:.2f} token/s",
        "GenerateSpeedPerClient": f"{run.token_rate / run.concurrency:.2f} token/s",
        "Failed": len(run.traces) - len(returned),
        "Cached Prompt Tokens": "not reported" if run.cached_share is None else f"{run.cached_share:.1%}",
    }
    table = PrettyTable(["METRICS", "VALUE"], align="l")
    table.add_rows([[name, value] for name, value in rows.items()])
    return table


def empty_replies(run: Run) -> str | None:
    """A sentence if the model ended many replies at its first token, so that the run measured little decoding."""
    empty = sum(trace.tokens <= 1 for trace in run.returned)
    if empty <= len(run.returned) / 4:
        return None
    return (
        f"Note: {empty} of {len(run.returned)} replies ended at their first token, so this run says little of decoding."
    )


def problems(run: Run) -> list[str]:
    """A line for each of the commonest failures, and one if the run was interrupted."""
    errors = Counter(trace.error for trace in run.traces if trace.error is not None)
    lines = [f"{count} failed: {printable(error)}" for error, count in errors.most_common(10)]
    if len(errors) > 10:
        lines.append(f"and {len(errors) - 10} other errors")
    if len(run.traces) < run.total:
        lines.append(f"interrupted: {run.total - len(run.traces)} of {run.total} requests did not end")
    return lines


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def write_trace(run: Run, path: Path) -> None:
    path.write_text("[\n" + ",\n".join(json.dumps(trace.format()) for trace in run.traces) + "\n]\n")


def plot_run(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure  # takes half a second, which only a plot should pay

    figure = Figure(figsize=(11, 7), layout="constrained")
    (first, decode), (rate, timeline) = figure.subplots(2, 2)
    for axes, name in ((first, "FirstTokenTime"), (decode, "DecodeTime")):
        axes.hist(np.array(run.values(name)) * 1000, bins=30)
        axes.set(title=name, xlabel="ms", ylabel="requests")

    times = [at - run.started for trace in run.returned for at in trace.times]
    weights = [count * 40 / run.elapsed for trace in run.returned for count in trace.counts]
    rate.hist(times, bins=40, range=(0, run.elapsed), weights=weights)
    rate.set(title="GenerateSpeed", xlabel="s since the start", ylabel="token/s")

    spans: dict[str, list[tuple[int, float, float]]] = {"before the first token": [], "decoding": [], "failed": []}
    for row, trace in enumerate(run.traces):
        sent, metrics = trace.sent - run.started, trace.metrics()
        end = sent + (metrics["GenerateTime"] or run.elapsed / 200)
        if trace.error:
            spans["failed"].append((row, sent, end))
        else:
            turn = sent + metrics["FirstTokenTime"] if metrics["FirstTokenTime"] else end
            spans["before the first token"].append((row, sent, turn))
            spans["decoding"].append((row, turn, end))
    for (label, lines), color in zip(spans.items(), ("tab:orange", "tab:blue", "tab:red"), strict=True):
        if lines:
            timeline.hlines(*zip(*lines, strict=True), color=color, label=label)
            timeline.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    timeline.set(xlabel="s since the start", ylabel="request")
    figure.savefig(path, dpi=110)
