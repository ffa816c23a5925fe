"""A result as text for the terminal, and as one HTML file that needs nothing else."""

import base64
import io
import os.path
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from prettytable import PrettyTable

from halimede.measure.report import printable

Result = dict[str, Any]

_STAGES = {"alone": "one stream", "loaded": "under load"}
_OUTCOMES = {True: "pass", False: "fail", None: "not measured"}
_FLOOR = 1e-7  # where the logarithmic axes draw an error of 0


def check_rows(result: Result) -> list[list[str]]:
    """Each check's title, value, threshold and outcome."""
    rows = []
    for check in result["checks"]:
        spell = "{:.2%}".format if check["relation"] == ">=" else "{:.3g}".format
        value = "-" if check["value"] is None else spell(check["value"])
        rows.append([check["title"], value, f"{check['relation']} {spell(check['limit'])}", _OUTCOMES[check["passed"]]])
    return rows


def findings(result: Result) -> list[str]:
    """What is reported and not judged."""
    summary, lines = result["summary"], []
    if summary["scored_tokens"]:
        scored = "Scored {scored_tokens} tokens on both sides. The largest logprob error is {max_error:.3g}."
        lines.append(scored.format_map(summary))
    first = summary["first_divergence"]
    earliest = "" if first is None else f" The earliest divergence is at reply token {first + 1}."
    lines.append(
        "{identical_replies} of {replies} greedy replies equal the reference's.".format_map(summary) + earliest
    )
    lines.append("{identical_under_load} of {repeated_replies} replies are the same under load.".format_map(summary))
    for stage, ratio in summary["speed_ratio"].items():
        own, other = (result[side]["speed"][stage] for side in ("sut", "ref"))
        lines.append(
            f"Speed, {_STAGES[stage]}: {ratio:.2f} times the reference's ({own:.1f} and {other:.1f} tokens/s)."
        )
    return lines


def as_text(result: Result) -> str:
    table = PrettyTable(["check", "value", f"threshold ({result['precision']})", "result"], align="l")
    table.add_rows(check_rows(result))
    problems = [printable(problem) for problem in result["problems"]]
    more = [f"and {len(problems) - 10} more problems"] if len(problems) > 10 else []
    return "\n".join([str(table), *findings(result), *problems[:10], *more, f"Verdict: {result['verdict'].upper()}"])


def write_html(result: Result, path: Path) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    values = {"rows": check_rows(result), "findings": findings(result), "plots": _plots(result), "split": _split}
    path.write_text(template.render(result | values), encoding="utf-8", errors="backslashreplace")


def _split(text: str, other: str | None) -> tuple[str, str]:
    """The start that `text` shares with `other`, and the rest."""
    shared = len(text if other is None else os.path.commonprefix([text, other]))  # noqa: RUF071 (not paths)
    return text[:shared], text[shared:]


def _plots(result: Result) -> str | None:
    """A PNG in base64. No text of a user's or a model's goes into it."""
    from matplotlib.figure import Figure

    cases = [np.maximum(case["errors"], _FLOOR) for case in result["cases"]]
    errors = np.sort(np.concatenate(cases))
    if not errors.size:
        return None
    limit = next(check["limit"] for check in result["checks"] if check["name"] == "p99_error")
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    spread, along, speed = figure.subplots(1, 3, width_ratios=[3, 4, 2])

    spread.step([*errors[:1], *errors], np.linspace(0, 100, errors.size + 1), where="post")
    spread.axvline(limit, color="tab:red", linestyle="--", label="limit for 99% of tokens")
    spread.set(title="Logprob error", xscale="log", xlabel="nats", ylabel="% of tokens at or below")
    spread.legend(loc="upper left")

    positions = np.concatenate([np.arange(1, len(case) + 1) for case in cases])
    agrees = np.array([agreed for case in result["cases"] for agreed in case["agrees"]], bool)
    for chosen, color, label in ((agrees, "tab:blue", "same top-1"), (~agrees, "tab:orange", "another top-1")):
        along.scatter(positions[chosen], np.concatenate(cases)[chosen], s=5, color=color, alpha=0.6, label=label)
    along.axhline(limit, color="tab:red", linestyle="--")
    along.set(title="Error by position", yscale="log", xlabel="position in the sequence", ylabel="nats")
    along.legend(loc="lower right", markerscale=2)

    for side, offset, color, label in (("ref", -0.2, "tab:gray", "reference"), ("sut", 0.2, "tab:blue", "under test")):
        stages = [(at + offset, result[side]["speed"].get(stage, np.nan)) for at, stage in enumerate(_STAGES)]
        speed.bar_label(speed.bar(*zip(*stages, strict=True), width=0.4, color=color, label=label), fmt="%.0f")
    speed.set(title="Speed", ylabel="output tokens/s", xticks=[0, 1], xticklabels=list(_STAGES.values()))
    speed.margins(y=0.4)
    speed.legend(loc="upper left")

    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    return base64.b64encode(picture.getvalue()).decode()
