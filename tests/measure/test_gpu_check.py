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


def test_speed_is_held_to_its_targets(tmp_path):
    race = speed.Race("cuda", torch.device("cuda"), "bfloat16", tmp_path)
    judges = dict(race.stages()["speed, transformers"])
    assert judges["streams = 1"]() == (False, "a side was not timed")
    race.save("limits", [1e12, 1e15])  # so that one stream's 128 steps, of 15 GB each, take at least 1.92 s
    for ours, passes in ((2.7, True), (2.8, False)):
        race.save("halimede", [ours] * 3), race.save("transformers", [8.2] * 3)
        assert judges["streams = 1"]()[0] is judges["streams = 256"]()[0] is passes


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
    code = f"""import os, time; print('["first", true, "fine"]', flush=True); {ending}"""
    report = stages.CheckLog(tmp_path / "lines", "a card")
    stages.run_stage("stage", [sys.executable, "-c", code], time.monotonic() + 3, report)
    _, first, last = map(json.loads, (tmp_path / "lines").read_text().splitlines())
    assert first == {"check": "first", "passed": True, "detail": "fine"}
    assert last["passed"] is False and fate in last["detail"] and report.end() == 1
