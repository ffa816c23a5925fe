"""Overlapped steps and host KV space under the real scheduler, on CPU tensors."""

import contextlib
from collections import Counter
from unittest import mock

import pytest

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from halimede.measure.gpu_check.speed import generate
from halimede.protocol.errors import LoadError
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import EngineRequest
from halimede.protocol.step import PENDING, Chunk, SamplingMetadata, StepPlan
from halimede.runner.loading.platform import Platform
from halimede.runner.memory import swap
from halimede.runner.runner import ModelRunner
from tests.engine.fakes import Bench
from tests.models.ranks import open_ranks
from tests.runner.driver import open_runner, random_tokens

CONTROLS = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"repetition_penalty": 1.3},
    {"temperature": 0, "min_tokens": 5},
    {"watermark": True},
]
CRAMPED = {"num_blocks": 8, "swap_space": 0.01}
queued = mock.patch.object(Platform, "queued", True)


class Alternating:
    """A grammar: a token's id is odd if that of the one before is even."""

    last = cost = 0

    def mask(self):
        return bytes([0b0101_0101 << (1 - self.last % 2)]) * 126

    def advance(self, token):
        assert (token - self.last) % 2
        self.last = token


def requests():
    return [
        EngineRequest(
            random_tokens(10 + 7 * i, i),
            SamplingParams(max_tokens=40 - i, seed=i, logprobs=1, **CONTROLS[i % 5]),
            constraint=Alternating() if i % 3 == 2 else None,
        )
        for i in range(6)
    ]


def run(model, **settings):
    """Each request's scored tokens, and counts of what the plans held."""
    seen, submit = Counter(), ModelRunner.submit

    def spy(runner, plan, masks):
        seen.update(out=len(plan.swap_out), back=len(plan.swap_in), steps=1, overlapped=len(runner._results))
        submit(runner, plan, masks)

    config = EngineConfig(model=str(model), device="cpu", threads=1, kv_cache_dtype="float32", **settings)
    with mock.patch.object(ModelRunner, "submit", spy), contextlib.closing(start_engine(config)) as engine:
        return [
            [one for output in outputs for one in output.logprobs] for outputs in generate(engine, requests())
        ], seen


def test_swapping_changes_no_bit(tiny_model, monkeypatch):
    monkeypatch.setattr(swap, "_SLAB_BYTES", 1 << 16)  # three blocks
    swapped, seen = run(tiny_model, **CRAMPED)
    assert seen["out"] > 3 and seen["back"] > 0
    assert swapped == run(tiny_model, num_blocks=64)[0]


def test_overlapped_steps_give_the_same_tokens(tiny_model):
    wanted, _ = run(tiny_model, num_blocks=64)
    with queued:
        found, seen = run(tiny_model, kernels="reference", max_num_batched_tokens=32, **CRAMPED)
    assert seen["overlapped"] > 0.9 * seen["steps"] and seen["back"] > 0
    assert [[one.token for one in run] for run in found] == [[one.token for one in run] for run in wanted]


def test_steps_overlap_under_tensor_parallelism(tiny_model):
    wanted, _ = run(tiny_model, num_blocks=64)
    with queued, open_ranks(tiny_model, tp=2, kernels="reference") as ranks:
        assert (ranks.capabilities.depth, ranks.capabilities.pending_tokens) == (2, True)
        bench = Bench(ranks, ranks.model.checkpoint)
        found = [stream.tokens for stream in bench.run(*requests())]
    assert found == [[one.token for one in run] for run in wanted]


def test_a_step_runs_on_a_token_that_the_host_has_not_seen(tiny_model):
    draw = SamplingMetadata(SamplingParams(temperature=0), 0, 3)
    with queued, open_runner(tiny_model, kernels="reference") as runner:
        runner.submit(StepPlan.of([Chunk(0, [5, 6, 7], 0, [0], draw)]))
        runner.submit(StepPlan.of([Chunk(0, [PENDING], 3, [0], draw)]))
        first, second = (runner.collect().tokens[0] for _ in range(2))
        runner.submit(StepPlan.of([Chunk(1, [5, 6, 7, first], 0, [1], draw, drafts=1)]))
        assert runner.collect().tokens.tolist() == [first, second]


def test_host_space_is_bounded(tiny_model, monkeypatch):
    monkeypatch.setattr(swap, "available_memory", lambda: 1 << 30)
    with open_runner(tiny_model, kernels="reference", swap_space=5) as runner:
        assert runner.capabilities.host_blocks == (1 << 29) // runner.model.kernels.layout.block_bytes
    with pytest.raises(LoadError, match=r"swap_space: .* less than one"), open_runner(tiny_model, swap_space=1e-6):
        pass
