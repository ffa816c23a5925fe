import argparse
import json
from types import SimpleNamespace

import pytest

from halimede.cli import main
from halimede.measure.goodput import highest_rate, target


def run_with(first_token_seconds):
    trace = SimpleNamespace(error=None, metrics=lambda: {"FirstTokenTime": first_token_seconds})
    return SimpleNamespace(traces=[trace], total=1, elapsed=1)


@pytest.mark.parametrize(("limit", "rate"), [("ttft:5100", 5), ("ttft:9000", 8), ("ttft:1", 0)])
def test_the_highest_rate_is_the_last_that_meets_the_targets(limit, rate):
    assert highest_rate(run_with, 8, dict([target(limit)])) == rate


@pytest.mark.parametrize("text", ["ttft", "itl:5", "ttft:0", "ttft:nan"])
def test_a_wrong_target_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="must be ttft"):
        target(text)


def test_a_sweep_reports_goodput(tiny_model, tmp_path):
    flags = ["--concurrency=4", "--input-len=8", "--output-len=4", f"--output={tmp_path / 'a.json'}"]
    assert main(["bench", str(tiny_model), *flags, "--goodput", "e2el:600000"]) == 0
    (row,) = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert row["met_share"] == 1 and row["goodput"] > 0 and row["highest_rate"] > 0
