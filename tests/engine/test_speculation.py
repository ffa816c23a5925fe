"""When drafts are made, and how long. The fake model's clock runs by its own costs, so nothing here is timed."""

import pytest

from halimede.protocol.errors import ErrorKind
from tests.engine.fakes import BLOCK, POISON, Bench, FakeExecutor, prompt, request, submit
from tests.engine.test_scheduler import CountUp, assert_as_alone


def chatting(streams, tokens=150):
    """Sampled, so that no n-gram repeats."""
    return [request(prompt(20, index), tokens, seed=index) for index in range(streams)]


def quoting(streams):
    return [request([*range(80), 0, 1, 2], 60, temperature=0, cache_salt=str(n)) for n in range(streams)]


def drafting(tokens=7, **fake):
    return Bench(FakeExecutor(800, **{"draft_length": 512} | fake), num_draft_tokens=tokens)


def gain(requests, **fake):
    """Over plain decoding, with the requests of each list running together."""
    benches = drafting(0, **fake), drafting(**fake)
    for bench in benches:
        for together in requests:
            assert_as_alone(bench.run(*together))
    return benches[0].executor.now / benches[1].executor.now


def test_ngrams_save_steps_on_a_quotation_but_are_not_tried_in_a_large_batch():
    def totals(streams):
        bench = Bench(FakeExecutor(400), speculative_tokens=4, max_num_batched_tokens=4096)
        assert_as_alone(bench.run(*quoting(streams)))
        return bench.totals

    assert totals(1).steps < 40
    assert totals(32).drafted_tokens == 0


def test_ngrams_back_off_when_they_miss():
    # Ten tokens in random order: nearly every pair has been seen before, and says nothing of the next.
    bench = Bench(FakeExecutor(row_cost=lambda rows: 0.7 + 0.3 * rows), speculative_tokens=4)
    noise = request([0] * 9, 500, min_tokens=500, stop_token_ids=[token for token in range(100) if token % 9])
    assert_as_alone(bench.run(noise))
    draft_tokens = [sum(step.values()) - 1 for step in bench.steps[1:]]
    assert sum(draft_tokens) > 0
    assert sum(draft_tokens[-200:]) < 40


def test_a_good_draft_gains_and_a_better_one_writes_longer_drafts():
    assert gain([chatting(1)]) > 1.6
    lengths = []
    for skill in (50, 95):
        bench = drafting(skill=skill)
        bench.run(*chatting(1, 300))
        lengths.append(bench.totals.drafted_tokens / bench.totals.drafts)
    assert lengths[0] < 3 and lengths[1] > 5


@pytest.mark.parametrize(
    ("streams", "fake"),
    [
        (1, {"skill": 0}),
        (1, {"pass_cost": 1.0}),  # a draft as slow as the model
        (1, {"row_cost": float}),  # a machine on which two rows take twice as long as one
        (8, {"row_cost": lambda rows: max(rows, 4)}),
        (32, {}),
    ],
    ids=["wrong", "slow", "no free rows", "8 streams", "32 streams"],
)
def test_a_draft_that_cannot_pay_costs_little(streams, fake):
    assert gain([chatting(streams, 100)] * 3, **fake) > 0.95


def test_the_measured_costs_set_the_length():
    bench = drafting(skill=95, row_cost=lambda rows: 1 if rows <= 3 else 3)
    bench.run(*chatting(1, 400))
    rows = [sum(step.values()) for step in bench.steps[-60:]]
    assert rows.count(3) > 50


def test_a_draft_that_was_wrong_is_tried_again():
    bench = drafting(skill=0)
    bench.run(*chatting(1, 300))
    bench.executor.skill, before = 90, bench.totals.accepted_tokens
    bench.run(*chatting(1, 400))
    assert bench.totals.accepted_tokens - before > 200


def test_ngrams_that_match_spare_the_draft_model_its_passes():
    bench = drafting(pass_cost=0.3)
    passes, propose = [], bench.executor.propose
    bench.executor.propose = lambda *arguments: (passes.append(1), propose(*arguments))[1]
    assert_as_alone(bench.run(request([7] * 30, 200, temperature=0, logit_bias={7: 1})))
    assert bench.totals.accepted_tokens > 160 and len(passes) == 0


def test_the_draft_reads_a_shared_prefix_once():
    bench, shared = drafting(), prompt(20 * BLOCK)
    assert_as_alone(bench.run(request([*shared, 1], 40)))
    first = bench.executor.draft_rows
    assert_as_alone(bench.run(request([*shared, 2], 40)))
    assert first > len(shared) > 2 * (bench.executor.draft_rows - first) > 0


def test_a_long_prompt_is_not_read_for_a_short_answer():
    bench = drafting(pass_cost=0.4)
    bench.run(*chatting(1))
    before = bench.executor.draft_rows
    assert_as_alone(bench.run(request(prompt(480, 5), 8)))
    assert bench.executor.draft_rows == before


def test_drafts_follow_a_grammar():
    bench = drafting(skill=100)
    (stream,) = bench.run(request([1, 2], 60, constraint=CountUp()))
    assert stream.tokens == list(range(10, 70)) and bench.totals.steps < 20


def test_a_draft_token_that_overflows_fails_no_request():
    bench = drafting()
    propose, wanted = bench.executor.propose, chatting(1, 30)
    bench.executor.propose = lambda *arguments: propose(*arguments)._replace(tokens=[POISON])
    assert_as_alone(bench.run(*wanted))
    assert max(sum(step.values()) for step in bench.steps[1:]) > 1

    poisoned = submit(bench, request([1, 2], 9, logit_bias={POISON: 1}))
    bench.run()
    assert (poisoned.tokens, poisoned.error.kind) == ([POISON], ErrorKind.INTERNAL)


@pytest.mark.parametrize("slow_passes", [1, 6])
def test_a_draft_that_once_looked_slow_is_timed_again(slow_passes):
    bench = drafting(skill=90, pass_cost=0.3)
    executor, propose, delays = bench.executor, bench.executor.propose, [6] * slow_passes

    def delayed(*arguments):
        executor.now += delays.pop() if delays else 0
        return propose(*arguments)

    executor.propose = delayed
    for _ in range(slow_passes):
        before = bench.totals.accepted_tokens
        bench.run(*chatting(1, 300))
    assert bench.totals.accepted_tokens - before > 150
