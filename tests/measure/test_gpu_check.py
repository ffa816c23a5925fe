"""The engine on the gpu kernels, through the checks of `make gpu-check`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from halimede.measure.gpu_check import engines, speed
from tests.elsewhere import interpreted


def verdict(label, folder):
    return dict(engines.checks("cpu", torch.device("cpu"), 1, ["float16"], folder))[label]()


@pytest.mark.parametrize("case", ["float32", "int8 weights and cache", "--attn torch"])
def test_the_engine_generates_the_reference_s_tokens(case, tmp_path):
    passed, detail = interpreted(verdict, f"engine, {case}", tmp_path)
    assert passed, detail
    assert "int8" in case or detail.startswith("12 of 12 tokens")


def test_speed_is_held_to_its_targets(tmp_path):
    race = speed.Race("cuda", torch.device("cuda"), "bfloat16", tmp_path)
    judges = dict(race.checks())
    assert judges["streams = 1"]() == (False, "a side was not timed")
    race._limits = 1e12, 1e15  # so that one stream's 128 steps, of 15 GB each, take at least 1.92 s
    for ours, passes in ((2.7, True), (2.8, False)):
        race._seconds = {(side, n): s for n in (1, 256) for side, s in (("halimede", ours), ("transformers", 8.2))}
        assert judges["streams = 1"]()[0] is judges["streams = 256"]()[0] is passes


def test_without_a_gpu_it_says_so_and_fails():
    root, hidden = Path(__file__).parents[2], os.environ | {"CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": "", "ARGS": ""}
    ended = subprocess.run(["make", "gpu-check"], cwd=root, env=hidden, capture_output=True, text=True)
    assert ended.returncode and "there is no GPU" in ended.stderr


def crowded_verdict(folder, **settings):
    toy = engines.Toy(folder, "cpu", small=True, crowded=True)
    return toy.against_reference(**{"speculative_tokens": 3, "swap_space": 0.1, "num_blocks": 2} | settings)


def test_the_check_of_drafts_and_preemption_fails_if_either_never_happened(tmp_path):
    passed, detail = interpreted(verdict, "engine, speculation, swapping", tmp_path)
    assert passed, detail
    for idle in ({"speculative_tokens": 0}, {"num_blocks": 16}):
        assert not crowded_verdict(tmp_path, kernels="reference", **idle)[0]
    assert crowded_verdict(tmp_path, kernels="reference")[0]
