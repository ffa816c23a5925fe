"""The engine on the gpu kernels, through the checks of `make gpu-check`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from halimede.measure.gpu_check import engines, speed, stages
from tests.elsewhere import interpreted


def verdict(label, folder):
    return dict(engines.checks("cpu", torch.device("cpu"), 1, ["float16"], folder))[label]()


@pytest.mark.parametrize(
    "case", ["float32", pytest.param("int8 weights and cache", marks=pytest.mark.long), "--attn torch"]
)
def test_the_engine_generates_the_reference_s_tokens(case, tmp_path):
    passed, detail = interpreted(verdict, f"engine, {case}", tmp_path)
    assert passed, detail
    assert "int8" in case or detail.startswith("12 of 12 tokens")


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


def crowded_verdict(folder, **settings):
    toy = engines.Toy(folder, "cpu", small=True, crowded=True)
    return toy.against_reference(**{"speculative_tokens": 3, "swap_space": 0.1, "num_blocks": 2} | settings)


@pytest.mark.long
def test_the_check_of_drafts_and_preemption_fails_if_either_never_happened(tmp_path):
    passed, detail = interpreted(verdict, "engine, speculation, swapping", tmp_path)
    assert passed, detail
    for idle in ({"speculative_tokens": 0}, {"num_blocks": 16}):
        assert not crowded_verdict(tmp_path, kernels="reference", **idle)[0]
    assert crowded_verdict(tmp_path, kernels="reference")[0]


def bits_verdict(folder, batch_invariant):
    return engines.Toy(folder, "cpu", small=True).same_bits("float32", batch_invariant)


@pytest.mark.long
def test_only_the_fixed_order_gives_the_same_bits_under_any_load(tmp_path):
    passed, detail = interpreted(bits_verdict, tmp_path, True)
    assert passed, detail
    assert not interpreted(bits_verdict, tmp_path, False)[0]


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
