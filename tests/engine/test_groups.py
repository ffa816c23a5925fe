"""Windows and recurrent state in the one pool. The fake model checks every lane of every page that it reads."""

import random

import pytest

from halimede.protocol.cache import CacheGroup, blocks_needed, token_capacity
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.request import Media
from tests.engine.fakes import BLOCK, Bench, FakeExecutor, alone, prompt, request, submit

FULL = CacheGroup.full(BLOCK, 512)
WINDOW = FULL._replace(width=3, reach=23)
STATE = CacheGroup(64, 8, width=5, reach=1, recurrent=True)
KINDS = {"window": (FULL, WINDOW), "recurrent": (FULL, STATE), "both": (FULL, WINDOW, STATE)}


def bench_of(groups, num_blocks=400, can=None, **settings):
    return Bench(FakeExecutor(num_blocks, groups=groups, **can or {}), **settings)


@pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
def test_every_request_gets_its_own_tokens_under_any_load(groups):
    seen = dict.fromkeys(["preemptions", "cached_tokens", "accepted_tokens", "swapped_in"], 0)
    for seed in range(80):
        rng = random.Random(seed)
        can = {"host_blocks": rng.choice([0, 4, 60]), "depth": rng.choice([1, 3]), "draft_length": rng.choice([0, 512])}
        bench = bench_of(
            groups,
            blocks_needed(groups, 200) + rng.choice([0, 7, 30, 300]),
            can | {"pending_tokens": rng.random() < 0.5},
            max_num_batched_tokens=rng.choice([7, 33, 512]),
            enable_prefix_caching=rng.random() < 0.8,
            speculative_tokens=rng.choice([0, 5]),
        )
        streams = []
        for _ in range(6):
            tokens = prompt(rng.choice([0, 64, 70, 128])) + prompt(rng.choice([1, 15, 32]), rng.random())
            streams.append(submit(bench, request(tokens, rng.randint(5, 40), rng.choice([0, 0, -1]), temperature=0)))
            bench.step(rng.choice([0, 1, 9]))
        bench.run()
        assert all(stream.result == alone(stream.request) for stream in streams)
        for name in seen:
            seen[name] += getattr(bench.executor if name == "swapped_in" else bench.totals, name)
    assert all(seen.values()), seen


@pytest.mark.parametrize(("kind", "held"), [("window", 26 + 3 * 3), ("recurrent", 26 + 5)])
def test_pages_behind_a_sequence_are_freed(kind, held):
    bench = bench_of(KINDS[kind], max_num_batched_tokens=100)
    submit(bench, request(prompt(400), 50))
    bench.step(4 + 8)
    assert bench.pool.used == held


@pytest.mark.parametrize(("kind", "cached"), [("window", 144), ("recurrent", 128), ("both", 128)])
def test_a_prefix_hit_ends_where_every_group_can_resume(kind, cached):
    bench = bench_of(KINDS[kind])
    bench.run(request(prompt(300)))
    (second,) = bench.run(request(prompt(150) + prompt(9, 1)))
    assert second.result == alone(second.request) and second.outputs[0].cached_tokens == cached


def test_equal_prompts_that_arrive_together_share_their_checkpoints():
    streams = bench_of(KINDS["recurrent"]).run(*(request(prompt(140), seed=seed) for seed in range(3)))
    assert [stream.outputs[0].cached_tokens for stream in streams] == [0, 128, 128]


@pytest.mark.parametrize("groups", KINDS.values(), ids=KINDS)
def test_the_longest_request_that_is_taken_ends(groups):
    bench = bench_of(groups, blocks_needed(groups, 320))
    assert token_capacity(groups, bench.pool.size) == 320
    (longest,) = bench.run(request(prompt(250), 71, ignore_eos=True))
    assert longest.result == alone(longest.request)
    with pytest.raises(InvalidRequest, match=r"the whole KV cache holds \(320\)"):
        submit(bench, request(prompt(250), 72))


@pytest.mark.parametrize(("whole", "counts"), [(True, [50, 20, 5]), (False, [20, 20, 20, 15])])
def test_a_chunk_runs_on_to_the_end_of_an_image_whose_tokens_see_each_other(whole, counts):
    bench = bench_of(KINDS["window"], can={"whole_images": whole}, max_num_batched_tokens=20)
    (stream,) = bench.run(request(prompt(75), 1, media=(Media(10, 50, b"a", None),)))
    assert stream.result == alone(stream.request) and [step[stream.id] for step in bench.steps] == counts
