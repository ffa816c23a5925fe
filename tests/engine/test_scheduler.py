"""The scheduler against a fake model, stepped by hand."""

import contextlib
import copy
import random
from dataclasses import replace

import pytest

from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.request import FinishReason, Media
from tests.engine.fakes import BLOCK, EOS, POISON, Bench, FakeExecutor, alone, batch_media, prompt, request, submit

EXECUTORS = {
    "plain": {},
    "pipeline": {"depth": 3, "stages": 2},
    "overlapped": {"depth": 2, "pending_tokens": True},
    "host space": {"host_blocks": 6},
    "pipeline with host space": {"depth": 2, "stages": 2, "host_blocks": 40},
    "overlapped with host space": {"depth": 2, "pending_tokens": True, "host_blocks": 3},
    "a draft": {"draft_length": 512},
    "overlapped with host space and a short draft": {
        "depth": 2,
        "pending_tokens": True,
        "host_blocks": 3,
        "draft_length": 50,
    },
    "pipeline with a draft": {"depth": 3, "stages": 2, "draft_length": 512},
    "own cache": {"chunking": False, "prefix_reuse": False, "speculation": False},
}


def assert_as_alone(streams):
    for stream in streams:
        assert stream.result == alone(stream.request)


def random_request(rng):
    tokens = prompt(rng.choice([0, 16, 40]), rng.randrange(2)) + prompt(rng.randint(1, 30), rng.randrange(4))
    max_tokens = rng.randint(0, 40)
    return request(
        tokens,
        max_tokens,
        priority=rng.choice([0, 0, 0, -1, 1]),
        media=[Media(14, 20, rng.choice([b"a", b"b"]), {})] if len(tokens) > 20 and rng.random() < 0.2 else (),
        seed=rng.randrange(9),
        temperature=rng.choice([0, 1]),
        repetition_penalty=rng.choice([1, 1, 1, 1.2]),
        stop_token_ids=rng.sample(range(90), rng.choice([0, 3])),
        min_tokens=rng.randint(0, max_tokens) // 2,
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 0]),
    )


PAIRS = ("pipeline with host space", "overlapped with host space", "pipeline with a draft")


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[pytest.mark.long] * (kind in PAIRS)) for kind in EXECUTORS])
def test_any_load_gives_each_request_its_solo_result_and_leaks_nothing(kind):
    preemptions = accepted = swapped = pending = passes = 0
    for seed in range(30):
        rng = random.Random(seed)
        bench = Bench(
            FakeExecutor(rng.choice([7, 9, 14, 60]), free_rows=rng.choice([4, 16]), **EXECUTORS[kind]),
            max_num_batched_tokens=rng.choice([1, 5, 16, 33, 512]),
            max_num_seqs=rng.choice([1, 3, 256]),
            max_num_prefills=rng.choice([None, 1]),
            max_swaps_per_step=rng.choice([None, 0, 1]),
            enable_prefix_caching=rng.random() < 0.8,
            speculative_tokens=rng.choice([0, 5]),
        )
        streams, cancelled = [], set()
        for _ in range(16):
            streams.append(submit(bench, random_request(rng)))
            bench.step(rng.choice([0, 0, 1, 7]))
            if rng.random() < 0.2 and not (victim := rng.choice(streams)).ended.is_set():
                bench.cancel(victim.id)
                cancelled.add(victim)
        bench.run()
        assert_as_alone(set(streams) - cancelled)
        for stream in cancelled:
            assert stream.error.kind is ErrorKind.CANCELLED
            assert stream.tokens == alone(stream.request)[0][: len(stream.tokens)]
        if bench.executor.capabilities.chunking:
            assert max(sum(step.values()) for step in bench.steps) <= bench.config.max_num_batched_tokens
        assert max(map(len, bench.steps)) <= bench.config.max_num_seqs
        preemptions += bench.totals.preemptions
        accepted += bench.totals.accepted_tokens
        swapped += bench.executor.swapped_in
        pending += bench.executor.pending
        passes += bench.executor.draft_rows
    assert preemptions > 0 and (passes > 0) == ("draft" in kind)
    assert (accepted > 0, swapped > 0, pending > 0) == (kind != "own cache", "host" in kind, "overlapped" in kind)


@pytest.mark.parametrize("length", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK])
def test_prompts_around_a_block_boundary(length):
    same = request(prompt(length))
    bench = Bench()
    in_turn = bench.run(same) + bench.run(same)
    assert_as_alone(in_turn + Bench().run(*[same] * 4) + Bench(enable_prefix_caching=False).run(same, same))
    assert [stream.outputs[0].cached_tokens for stream in in_turn] == [0, (length - 1) // BLOCK * BLOCK]


def test_equal_prompts_that_arrive_together_are_read_once():
    bench = Bench()
    assert_as_alone(bench.run(*(request(prompt(65), 1, seed=seed) for seed in range(8))))
    assert bench.executor.rows == 65 + 7
    assert len(bench.steps) == 2


def test_a_hit_needs_the_same_start_salt_and_images():
    bench, tail = Bench(), prompt(2 * BLOCK + 1, "tail")

    def cached(*arguments, **options):
        (stream,) = bench.run(request(*arguments, **options))
        assert_as_alone([stream])
        return stream.outputs[0].cached_tokens

    assert [cached(prompt(BLOCK, start) + tail) for start in (1, 2, 1)] == [0, 0, 3 * BLOCK]
    assert [cached(tail, cache_salt=salt) for salt in (None, "a", "b", "a")] == [0, 0, 0, 2 * BLOCK]
    images = [
        Media(20, 24, b"cat", {}),
        Media(20, 24, b"dog", {}),
        Media(21, 25, b"cat", {}),
        Media(20, 24, b"cat", {}),
    ]
    assert [cached(tail, media=[image]) for image in images] == [BLOCK, BLOCK, BLOCK, 2 * BLOCK]


def test_colliding_hashes_give_no_false_hit():
    class Colliding(int):
        def __hash__(self):
            return 0

    bench, seqs = Bench(), []
    for salt in (1, 2, 1):
        stream = submit(bench, request(prompt(BLOCK + 1, salt)))
        seqs.append(bench.queue.open[stream.id])
        seqs[-1].tokens = [Colliding(token) for token in seqs[-1].tokens]
    first, other, same = seqs
    bench.pool.assign(first, 0)
    bench.pool.publish(first, BLOCK)
    assert hash(tuple(other.tokens)) == hash(tuple(same.tokens))
    assert (bench.pool.lookup(other), bench.pool.lookup(same)) == (0, BLOCK)


def test_touched_blocks_go_first_then_untouched_then_the_oldest_cached():
    bench = Bench(FakeExecutor(5))
    for salt in range(9):
        bench.run(request(prompt(4, salt)))
    assert set(bench.executor.cache) == {0}
    for salt in range(5):
        bench.run(request(prompt(BLOCK + 1, salt), 1))
    hits = [bench.run(request(prompt(BLOCK + 1, salt), 1))[0].outputs[0].cached_tokens for salt in (4, 3, 2, 1, 0)]
    assert hits == [BLOCK] * 4 + [0]


def test_a_request_larger_than_the_pool_is_refused_and_the_next_runs():
    bench = Bench(FakeExecutor(2))
    with pytest.raises(InvalidRequest, match=r"prompt: .*KV cache holds 32"):
        submit(bench, request(prompt(33), 1))
    with pytest.raises(InvalidRequest, match=r"max_tokens: .*KV cache"):
        submit(bench, request(prompt(20), 14))
    exact, unlimited = bench.run(request(prompt(20), 13), request(prompt(20), None))
    assert exact.tokens == unlimited.tokens == alone(exact.request)[0]
    assert unlimited.outputs[-1].finish is FinishReason.SEQUENCE_LIMIT


def test_a_pool_that_fits_three_of_thirty_two_preempts_and_changes_nothing():
    requests = [request(prompt(32) + prompt(5, seed), 40, seed=seed) for seed in range(32)]
    bench = Bench(FakeExecutor(2 + 3 * 3))
    assert_as_alone(bench.run(*requests))
    assert bench.totals.preemptions > 0
    assert (bench.totals.prompt_tokens, bench.totals.generated_tokens) == (32 * 37, 32 * 40)


@pytest.mark.parametrize("caching", [True, False])
def test_host_space_saves_preempted_requests_from_being_recomputed(caching):
    def rows(**settings):
        bench = Bench(FakeExecutor(8, host_blocks=8), enable_prefix_caching=caching, **settings)
        slow = submit(bench, request(prompt(96), 20))
        bench.step()
        assert_as_alone([slow, *bench.run(request(prompt(120, "urgent"), 1, priority=-1))])
        assert bench.totals.preemptions == 1
        return bench.executor.rows

    assert rows() == 96 + 19 + 120
    assert rows(max_swaps_per_step=0) == rows() + 96


def test_an_evicted_prefix_returns_from_host_space():
    bench = Bench(FakeExecutor(4, host_blocks=8))
    streams = [bench.run(request(prompt(50, salt)))[0] for salt in (1, 2, 3, 1)]
    assert_as_alone(streams)
    assert (streams[-1].outputs[0].cached_tokens, bench.executor.swapped_in) == (48, 3)


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_logprobs_are_whole_when_the_prompt_is_cached(max_tokens):
    bench, scoring = Bench(max_num_batched_tokens=7), request(prompt(48), max_tokens, prompt_logprobs=0)
    streams = bench.run(scoring) + bench.run(scoring)
    assert_as_alone(streams)
    assert [scored.token for scored in streams[1].outputs[0].prompt_logprobs] == scoring.prompt[1:]
    assert streams[1].outputs[-1].finish is FinishReason.OUTPUT_LIMIT


@pytest.mark.parametrize("order", [1, -1])
def test_a_penalised_and_a_plain_request_do_not_mix(order):
    streams = Bench().run(*[request(prompt(9), frequency_penalty=1), request(prompt(9))][::order])
    assert_as_alone(streams)
    assert streams[0].tokens != streams[1].tokens


def test_a_row_that_overflows_fails_alone_and_is_not_cached():
    bench = Bench()
    bad, good = bench.run(request([*prompt(40), POISON]), request(prompt(9, 1)))
    assert "float16" in bad.error.message
    assert_as_alone([good])
    assert bench.run(request(prompt(41)))[0].outputs[0].cached_tokens == 0


def test_a_long_prompt_delays_streams_by_one_chunk_at_a_time():
    bench = Bench(max_num_batched_tokens=64)
    streams = [submit(bench, request(prompt(4, salt), 30)) for salt in range(8)]
    bench.step(2)
    bench.run(request(prompt(511), 1, priority=-1))
    assert all(stream.id in step for step in bench.steps[:30] for stream in streams)
    assert max(sum(step.values()) for step in bench.steps) == 64


def test_priority_orders_the_queue_and_displaces_running_requests():
    bench = Bench(max_num_seqs=1)
    low = submit(bench, request(prompt(4), priority=5))
    bench.step(2)
    late, first, second = bench.run(*(request(prompt(4), priority=priority) for priority in (5, 1, 1)))
    ids = [next(iter(step)) for step in bench.steps]
    assert ids == [low.id] * 2 + [first.id] * 8 + [second.id] * 8 + [low.id] * 6 + [late.id] * 8
    assert_as_alone([low])


def test_an_urgent_prompt_passes_a_long_one():
    bench = Bench(max_num_batched_tokens=16)
    submit(bench, request(prompt(200)))
    bench.step()
    urgent = submit(bench, request(prompt(8, 1), priority=-1))
    bench.step()
    assert urgent.tokens


@pytest.mark.parametrize(("streams", "batch"), [(12, 6), (30, 10), (32, 8), (60, 15)])
def test_a_pipeline_spreads_streams_evenly_and_adds_spare_batches_for_many(streams, batch):
    bench = Bench(FakeExecutor(depth=4, stages=2))
    bench.run(*(request(prompt(2, salt), 10) for salt in range(streams)))
    assert bench.executor.most_in_flight == streams // batch
    assert {len(step) for step in bench.steps[1 : -streams // batch]} == {batch}


def test_a_pipeline_overlaps_the_chunks_of_one_prompt():
    bench = Bench(FakeExecutor(depth=2, stages=2), max_num_batched_tokens=32)
    assert_as_alone(bench.run(request(prompt(100), 1)))
    assert bench.executor.most_in_flight == 2
    assert [sum(step.values()) for step in bench.steps] == [16] * 6 + [4]


def test_overlapped_steps_run_ahead_but_not_past_the_limit():
    bench = Bench(FakeExecutor(depth=2, pending_tokens=True))
    assert_as_alone(bench.run(request(prompt(4), 10)))
    assert (bench.executor.pending, bench.executor.rows) == (9, 4 + 9)


def test_end_tokens_and_min_tokens():
    def run(**params):
        (stream,) = Bench().run(request(prompt(4), 6, logit_bias={EOS: 100}, **params))
        return len(stream.tokens), stream.tokens[-1], stream.outputs[-1].finish

    assert run() == (1, EOS, FinishReason.STOP)
    assert run(min_tokens=3) == (4, EOS, FinishReason.STOP)
    assert run(ignore_eos=True) == (6, EOS, FinishReason.OUTPUT_LIMIT)
    assert run(ignore_eos=True, stop_token_ids=[EOS]) == (1, EOS, FinishReason.STOP)


class CountUp:
    cost = 0

    def __init__(self, fail_in=None):
        self.next, self.fail_in = 10, fail_in

    def mask(self):
        assert (self.fail_in, self.next) != ("mask", 12)
        return (1 << self.next).to_bytes(13, "little")

    def advance(self, token):
        assert (self.fail_in, self.next) != ("advance", 12)
        self.next = token + 1

    def fork(self):
        return copy.copy(self)


@pytest.mark.parametrize("kind", ["plain", "pipeline", "overlapped", "a draft"])
def test_a_constraint_sees_every_token_and_fails_alone(kind):
    bench = Bench(FakeExecutor(**EXECUTORS[kind]), speculative_tokens=4)
    good, *broken = bench.run(*(request([10, 11] * 4, 5, constraint=CountUp(at)) for at in (None, "mask", "advance")))
    assert good.tokens == [10, 11, 12, 13, 14]
    assert [(stream.tokens, stream.error.kind) for stream in broken] == [([10, 11], ErrorKind.INTERNAL)] * 2


def test_images_are_batched_once_a_step_and_a_failure_there_spares_text():
    def pictured(batch):
        return replace(request(prompt(20), 2, media=[Media(5, 9, b"cat", {})]), batch_media=batch)

    bench, seen = Bench(enable_prefix_caching=False), []
    submit_plan = bench.executor.submit
    bench.executor.submit = lambda plan, masks: (seen.append(plan.media), submit_plan(plan, masks))
    counting = pictured(batch_media)
    assert_as_alone(bench.run(counting, request([1], 3), counting))
    assert [media and list(map(len, media["by_chunk"])) for media in seen[:3]] == [[1, 0, 1], [1, 0, 1], None]
    broken, text = bench.run(pictured(lambda chunks: 1 / 0), request([1], 3))
    assert "image processor" in broken.error.message
    assert_as_alone([text])


@pytest.mark.parametrize("after", ["first", "claim"])
def test_a_job_outlives_a_replica_that_is_dismissed_while_taking_it(after):
    bench = Bench()
    old, method = bench.scheduler, getattr(bench.queue, after)
    calls = iter(range(-1 if after == "first" else 0, 99))  # a step looks at the queue once before it admits

    def then_dismissed(*arguments):
        result = method(*arguments)
        if next(calls) == 0:
            bench.queue.dismiss(old, RequestError(ErrorKind.UNAVAILABLE, "lost"))
        return result

    stream = submit(bench, request(prompt(40)))
    setattr(bench.queue, after, then_dismissed)
    with contextlib.suppress(Exception):
        old.schedule()
    fresh = Bench()
    fresh.queue = fresh.scheduler._queue = bench.queue
    bench.queue.enlist(fresh.scheduler)
    fresh.step(20)
    assert stream.wait(0).result == alone(stream.request)
