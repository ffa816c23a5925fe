"""The scheduler with the real CPU kernels: whatever the load, a request gets the same bits as it does alone."""

import contextlib
import random
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import ErrorKind
from halimede.protocol.step import DraftShape
from halimede.runner.runner import ModelRunner
from tests.engine.fakes import Bench, request, submit

CONTROLS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": {5: 6, 6: 6, 7: 6}},  # it repeats itself, so draft tokens hit
    {"temperature": 0.7, "logit_bias": {5: 9, 6: 8}, "frequency_penalty": 0.01},
    {"temperature": 1.2, "top_k": 40, "top_p": 0.9},
    {"typical_p": 0.8, "repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"min_p": 0.05, "watermark": True},
    {"temperature": 0, "logit_bias": {2: 7, 5: 6}, "min_tokens": 6},
]


class Limited:
    """A runner that offers the scheduler less than it has."""

    def __init__(self, runner, **can):
        self.capabilities = replace(runner.capabilities, **can)
        self.footprint = runner.footprint
        self.now, self.passes = 0.0, 0
        self.collect, self._runner, self.swapped_in = runner.collect, runner, 0

    def submit(self, plan, masks):
        self.swapped_in += len(plan.swap_in)
        self.now += 1  # a clock by which drafts pay, whatever the machine does
        self._runner.submit(plan, masks)

    def propose(self, plan, masks):
        self.now, self.passes = self.now + 0.05, self.passes + 1
        return self._runner.propose(plan, masks)


@pytest.fixture(scope="module", params=["auto", "int8"])
def model(request, tiny_model):
    settings = {"num_blocks": 64, "swap_space": 0.01, "kv_cache_dtype": request.param, "kernels": "cpu"}
    config = EngineConfig(model=str(tiny_model), self_draft=True, **settings)
    checkpoint = open_checkpoint(config)
    with contextlib.closing(ModelRunner(config, checkpoint)) as runner:
        yield runner, checkpoint


def workload(count):
    rng = random.Random(0)
    starts = [[], rng.choices(range(1003), k=16), rng.choices(range(1003), k=40)]
    return [
        request(
            rng.choice(starts) + rng.choices(range(1003), k=rng.choice([1, 15, 16, 17, 32])),
            rng.randint(8, 40),
            priority=rng.choice([0, 0, 0, -1]),
            seed=index,
            logprobs=2,
            prompt_logprobs=rng.choice([None, None, 1]),
            **CONTROLS[index % len(CONTROLS)],
        )
        for index in range(count)
    ]


def test_tokens_and_logprobs_are_bit_equal_to_a_solo_run_under_any_load(model):
    (runner, checkpoint), requests = model, workload(28)
    solo = [Bench(Limited(runner), checkpoint, enable_prefix_caching=False).run(one)[0].result for one in requests]
    seen = dict.fromkeys(["preemptions", "cached_tokens", "accepted_tokens", "swapped_in", "passes"], 0)
    for seed in range(24):
        rng = random.Random(seed)
        can = {"num_blocks": rng.choice([7, 9, 14, 64]), "host_blocks": rng.choice([0, 4, 40])}
        can["draft"] = rng.choice([None, DraftShape(40), DraftShape(512)])
        bench = Bench(
            Limited(runner, **can, depth=rng.choice([1, 1, 3]), free_rows=rng.choice([4, 16])),
            checkpoint,
            max_num_batched_tokens=rng.choice([3, 7, 16, 33, 512]),
            enable_prefix_caching=rng.random() < 0.8,
            speculative_tokens=rng.choice([0, 5]),
        )
        streams, cancelled = {}, set()
        for index in rng.choices(range(len(requests)), k=12):
            streams[submit(bench, requests[index])] = solo[index]
            bench.step(rng.choice([0, 0, 1, 7]))
            if rng.random() < 0.2 and not (victim := rng.choice(list(streams))).ended.is_set():
                bench.cancel(victim.id)
                cancelled.add(victim)
        bench.run()
        for stream, expected in streams.items():
            if stream in cancelled:
                assert stream.error.kind is ErrorKind.CANCELLED
                assert stream.tokens == expected[0][: len(stream.tokens)]
            else:
                assert stream.result == expected
        for name in seen:
            seen[name] += getattr(bench.executor if name in ("swapped_in", "passes") else bench.totals, name)
    assert all(seen.values()), seen


def test_a_row_that_overflows_half_precision_fails_alone_and_is_not_cached(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    # Only token 900 has anything in dimension 0, which the first layer's values magnify past 65,504.
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][900, 0] = 1
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e6
    save_file(weights, folder / "model.safetensors")
    config = EngineConfig(model=str(folder), num_blocks=16, kv_cache_dtype="float16")
    checkpoint = open_checkpoint(config)
    with contextlib.closing(ModelRunner(config, checkpoint)) as runner:
        healthy, poisoned = request(range(10, 20), logprobs=0), request([*range(30, 50), 900, *range(50, 90)])
        expected = Bench(runner, checkpoint).run(healthy)[0].result
        for budget in (512, 32):
            bench = Bench(runner, checkpoint, max_num_batched_tokens=budget)
            bad, good = bench.run(poisoned, healthy)
            assert "float16" in bad.error.message
            assert good.result == expected
            assert bench.pool.cached == 1  # the healthy request's
            assert bench.run(healthy)[0].result == expected  # on the blocks that the bad one left its values in
