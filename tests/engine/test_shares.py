"""Tenants share the engine by weight, and no token changes for it."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from halimede.protocol.errors import RequestError
from halimede.protocol.request import Tenancy
from tests.engine.fakes import Bench, FakeExecutor, prompt, request, submit


def of(name, number, tokens=30, weight=1.0, length=10):
    return replace(request(prompt(length, number), tokens, ignore_eos=True), tenant=Tenancy(name, weight))


@pytest.mark.parametrize(("blocks", "seqs"), [(512, 4), (6, 64)], ids=["slots", "blocks"])
def test_a_thousand_requests_do_not_hold_up_another_tenants_one(blocks, seqs):
    bench = Bench(FakeExecutor(blocks), max_num_seqs=seqs)
    for number in range(1000):
        submit(bench, of("flood", number, 5))
    bench.step(2)
    late = submit(bench, of("other", -1))
    bench.step(2)
    assert late.tokens
    bench.run()


def test_running_requests_come_to_follow_the_weights():
    bench = Bench(FakeExecutor(512), max_num_seqs=8)
    for name, weight in (("light", 1), ("heavy", 3)):
        for number in range(20):
            submit(bench, of(name, number, 60, weight))
        bench.step(10)
    assert Counter(seq.tenant.name for seq in bench.scheduler.running) == {"light": 2, "heavy": 6}
    assert bench.totals.preemptions == 6
    bench.run()


def test_prompts_that_run_one_at_a_time_follow_the_weights():
    bench, streams = Bench(FakeExecutor(512), max_num_seqs=1), {}
    for name, weight in (("light", 1), ("heavy", 3)):
        streams[name] = [submit(bench, of(name, number + 100 * weight, 1, weight)) for number in range(60)]
    while sum(bool(each.tokens) for own in streams.values() for each in own) < 40:
        bench.step()
    assert 9 <= sum(bool(each.tokens) for each in streams["light"]) <= 11


def test_a_full_queue_refuses_only_the_tenant_that_filled_it():
    bench = Bench(max_queue_size=6)
    for number in range(6):
        submit(bench, of("flood", number))
    for number in range(3):
        submit(bench, of("other", number))
    for name in ("flood", "other"):
        with pytest.raises(RequestError, match="already waiting"):
            submit(bench, of(name, 9))


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_tenants_ends_with_the_tokens_of_solo_runs(seed):
    rng = random.Random(seed)
    weights = {name: rng.choice([0.5, 1, 1, 7]) for name in "abc"}
    names = rng.choices("aaaabc", k=30)
    requests = [of(name, i, rng.randint(1, 40), weights[name], rng.randint(1, 60)) for i, name in enumerate(names)]
    requests = [replace(each, priority=rng.choice([0, 0, 0, 1])) for each in requests]
    limits = {"max_num_seqs": rng.choice([1, 3, 16]), "max_num_batched_tokens": rng.choice([7, 64])}
    bench, streams = Bench(FakeExecutor(rng.choice([8, 12, 64])), **limits), []
    for each in requests:
        streams.append(submit(bench, each))
        bench.step(rng.choice([0, 0, 3]))
    bench.run()
    assert [each.tokens for each in streams] == [Bench().run(each)[0].tokens for each in requests]
