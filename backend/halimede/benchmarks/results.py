"""The pairs measured so far: their file, their verdicts, their table and their plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import TypeAdapter

from halimede.benchmarks.plan import Comparison
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError
from halimede.protocol.validation import validating

VERSION = 1
CLOSE = 0.15  # a median this near to its target gets twice the pairs


@dataclass
class Results:
    conditions: dict[str, Any]  # the machine and the models, which all pairs must share
    versions: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, list[list[float]]] = field(default_factory=dict)  # by comparison: [ours, theirs] or [ours]
    notes: dict[str, str] = field(default_factory=dict)  # by comparison: why it was skipped or failed
    disturbed: dict[str, int] = field(default_factory=dict)  # by comparison: pairs during which other programs ran

    @classmethod
    def load(cls, path: Path, conditions: dict[str, Any]) -> "Results":
        values = read_json(path)
        if values.get("version") != VERSION or "pairs" not in values:
            raise LoadError(f"{path}: is not a comparison's results of version {VERSION}")
        with validating(path):
            results = TypeAdapter(cls).validate_python(values)
        for key, value in conditions.items():
            if (earlier := results.conditions.get(key)) != value:
                raise LoadError(f"{path}: was measured with {key} {earlier}, not {value}")
        return results

    def save(self, path: Path, comparisons: Sequence[Comparison]) -> None:
        summary = {each.name: self._summary(each) for each in comparisons if self.figures(each)}
        partial = path.with_name(path.name + ".part")
        partial.write_text(json.dumps({"version": VERSION, **asdict(self), "summary": summary}, indent=1) + "\n")
        partial.replace(path)

    def _summary(self, comparison: Comparison) -> dict[str, Any]:
        """Whole in itself, since the plan depends on the host."""
        figures = self.figures(comparison)
        return {
            "model": self._model(comparison),
            "workload": comparison.title,
            "sides": [contender.label for contender, _ in comparison.sides],
            "unit": comparison.ours[1].unit,
            "median": median(figures),
            "range": [min(figures), max(figures)],
            "rule": comparison.rule,
            "target": comparison.target,
            "met": self.met(comparison),
        }

    def _model(self, comparison: Comparison) -> str:
        return Path(self.conditions.get(comparison.model, comparison.model.replace("_", " "))).name

    def figures(self, comparison: Comparison) -> list[float]:
        """What is held against the target: each pair's ratio, as a speed-up where it is of times, or our own value."""
        pairs = self.pairs.get(comparison.name, [])
        if comparison.theirs is None:
            return [ours for (ours,) in pairs]
        return [theirs / ours if comparison.ours[1].unit in ("s", "ms") else ours / theirs for ours, theirs in pairs]

    def wanted(self, comparison: Comparison) -> int:
        """How many pairs a verdict needs."""
        first = self.figures(comparison)[: comparison.pairs]
        is_close = len(first) == comparison.pairs and abs(median(first) / comparison.target - 1) < CLOSE
        return comparison.pairs * (2 if comparison.noisy and is_close else 1)

    def met(self, comparison: Comparison) -> bool:
        figure, target = median(self.figures(comparison)), comparison.target
        return {">=": figure >= target, ">": figure > target, "<=": figure <= target}[comparison.rule]

    def verdict(self, comparison: Comparison) -> str:
        count, wanted, note = len(self.figures(comparison)), self.wanted(comparison), self.notes.get(comparison.name)
        if not count:
            return note or "not run"
        verdict = "met" if self.met(comparison) else "MISSED"
        if count < wanted:
            verdict += f" so far, of {wanted} pairs" + (f"; {note}" if note else "")
        disturbed = self.disturbed.get(comparison.name)
        return f"{verdict}; the machine was busy in {disturbed}" if disturbed else verdict

    def forget(self, comparison: Comparison) -> None:
        self.pairs.pop(comparison.name, None)
        self.disturbed.pop(comparison.name, None)

    def markdown(self, comparisons: Sequence[Comparison]) -> str:
        rows = [["name", "model", "workload", "ours", "against", "ratio", "pairs", "target", "verdict"], ["---"] * 9]
        for comparison in comparisons:
            pairs, cells = self.pairs.get(comparison.name, []), ["", "", ""]
            for index, (contender, workload) in enumerate(comparison.sides):
                values = [pair[index] for pair in pairs]
                cells[index] = contender.label + (f": {_spread(values)} {workload.unit}".rstrip() if pairs else "")
            if pairs and comparison.theirs:
                cells[2] = _spread(self.figures(comparison), 2 if comparison.noisy else 4)
            unit = "" if comparison.theirs else f" {comparison.ours[1].unit}"
            verdict = " ".join(self.verdict(comparison).split()).replace("|", "\\|")[:200]
            target = f"{comparison.rule} {comparison.target:g}{unit}"
            rows.append(
                [comparison.name, self._model(comparison), comparison.title, *cells, str(len(pairs)), target, verdict]
            )
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def plot(self, comparisons: Sequence[Comparison], path: Path) -> None:
        """The ratios of speeds, with their spread and their targets: those against peers, if there are any."""
        from matplotlib.figure import Figure  # takes half a second, which only a plot should pay

        shown = [each for each in comparisons if each.theirs and each.rule != "<=" and self.figures(each)]
        shown = [each for each in shown if each.has_peer] or shown
        figure = Figure(figsize=(11, 1.4 + 0.24 * len(shown)), layout="constrained")
        axes = figure.subplots()
        for row, comparison in enumerate(shown):
            ratios = self.figures(comparison)
            middle, color = median(ratios), "tab:blue" if self.met(comparison) else "tab:red"
            axes.barh(row, middle, xerr=[[middle - min(ratios)], [max(ratios) - middle]], color=color, height=0.6)
            axes.vlines(comparison.target, row - 0.45, row + 0.45, color="tab:orange", linewidth=2.5)
            axes.annotate(f"  {middle:.2f}", (max(*ratios, comparison.target), row), va="center", fontsize=8)
        sides = [" / ".join(dict.fromkeys(side[0].label for side in each.sides)) for each in shown]
        labels = [f"{self._model(each)}, {both}: {each.title}" for each, both in zip(shown, sides, strict=True)]
        axes.set_yticks(range(len(shown)), labels, fontsize=8)
        axes.margins(x=0.08, y=0.01)
        axes.invert_yaxis()
        axes.set_xlabel("speed ratio: median and range of pairs; the target is orange")
        figure.suptitle(f"{self.conditions['processor']}, {self.conditions['cores']} cores", parse_math=False)
        figure.savefig(path, dpi=110)


def _spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median, then the range."""
    middle = median(values)
    digits = digits or (0 if middle >= 100 else 1 if middle >= 20 else 2)
    span = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{middle:.{digits}f}{span}"
