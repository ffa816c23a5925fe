"""`make gpu-check`: its stages and its targets."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from halimede.measure.gpu_check import speed, stages
from tests.elsewhere import compiled


@pytest.mark.parametrize(
    ("limits", "stream", "load"),
    [(["NVIDIA H100 80GB HBM3", 2.9e12, 700e12], 270, 29000), (["NVIDIA L40S", 0.75e12, 395e12], 67.5, 14500)],
)
def test_speed_is_held_to_targets_that_are_scaled_to_the_card(tmp_path, limits, stream, load):
    table = speed.SpeedTable("cuda", torch.device("cuda"), "bfloat16", tmp_path)
    _, (_, one), (_, full) = table.checks("FP8")
    assert one() == (False, "it was not timed")
    table.save("limits", limits)
    for factor in (1.01, 0.99):
        table.save("FP8", {"1": stream * factor, "1024": load * factor})
        assert one()[0] is full()[0] is (factor > 1)


def test_the_same_bits_may_cost_a_twentieth(tmp_path):
    table = speed.SpeedTable("cuda", torch.device("cuda"), "bfloat16", tmp_path)
    table.save("16 bits", {"1": 104, "256": 106}), table.save("batch-invariant", {"1": 100, "256": 100})
    assert [judge()[0] for _, judge in table.checks("batch-invariant")[1:]] == [True, False]


def test_without_a_gpu_it_says_so_and_fails():
    root, hidden = Path(__file__).parents[2], os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": "", "ARGS": ""}
    ended = subprocess.run(["make", "gpu-check"], cwd=root, env=hidden, capture_output=True, text=True)
    assert ended.returncode and "there is no GPU" in ended.stderr


@pytest.mark.parametrize(("body", "passed"), [("pass", True), ("assert False", False)])
def test_the_tests_decide_their_stage(tmp_path, body, passed):
    (tmp_path / "test_one.py").write_text(f"def test_one(): {body}")
    report = stages.CheckLog(tmp_path / "lines", "a card")
    stages.run_tests([str(tmp_path), "--disable-plugin-autoload"], time.monotonic() + 60, report)
    assert report.end() == (not passed)


@pytest.mark.parametrize(
    ("ending", "fate"), [("os.abort()", "ended with status -6"), ("time.sleep(99)", "out of time")]
)
def test_a_stage_that_crashes_or_hangs_keeps_its_results(tmp_path, ending, fate):
    code = f"""import os, time; print('a banner\\nresult: ["first", true, "fine"]', flush=True); {ending}"""
    report = stages.CheckLog(tmp_path / "lines", "a card")
    stages.run_stage("stage", [sys.executable, "-c", code], time.monotonic() + 3, report)
    _, first, last = map(json.loads, (tmp_path / "lines").read_text().splitlines())
    assert first == {"check": "first", "passed": True, "detail": "fine"}
    assert last["passed"] is False and fate in last["detail"] and report.end() == 1


def untuned_cases():
    """Those that a layer of the table runs at its real size, and that the tuner was not told of."""
    from unittest import mock

    from halimede.benchmarks.offline import CARDS, compiling_for
    from halimede.kernels.gpu.selector import Selector
    from halimede.measure.gpu_check import layers
    from halimede.measure.gpu_check.limits import Limits

    ran, timer = set(), layers.LayerTimer(torch.device("meta"), CARDS["sm_90"])
    with (
        compiling_for("sm_90", build=False),
        mock.patch.object(Selector, "run", lambda selector, ops, case, *_: ran.add(case)),
        mock.patch.object(layers, "seconds_for", lambda work, device: (work(), 12e-6)[1]),
    ):
        wanted = list(layers.layers("bfloat16", CARDS["sm_90"]))
        verdicts = {layer.title: timer.judge(layer, Limits("a card", 3e12, 790e12))[0] for layer in wanted}
    return ran ^ {case for layer in wanted for case in layer.cases}, verdicts


def test_the_layers_that_are_timed_are_those_that_were_tuned():
    untuned, verdicts = compiled(untuned_cases)
    assert untuned == set() and verdicts["QKV, FP8"] and not verdicts["output, FP8"]  # 12 µs, against 14.3 and 11.6
