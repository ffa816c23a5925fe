"""One request's long prompt or costly grammar does not hold up the others."""

import pytest

from tests.engine.fakes import Bench, FakeExecutor, alone, prompt, request, submit


def bench(**capabilities):
    return Bench(FakeExecutor(num_blocks=400, **capabilities), max_num_batched_tokens=16)


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("capabilities", [{}, {"depth": 2, "pending_tokens": True}, {"depth": 3, "stages": 2}], ids=str)
def test_a_short_prompt_passes_long_ones(ahead, capabilities):
    engine = bench(**capabilities)
    long = [submit(engine, request(prompt(400, salt))) for salt in range(ahead)]
    engine.step(2)
    short = submit(engine, request(prompt(20, 9), max_tokens=2))
    engine.step(12)
    assert short.ended.is_set() and not any(each.began.is_set() for each in long)
    engine.run()
    assert all(each.result == alone(each.request) for each in (short, *long))


def test_the_long_prompt_keeps_half_of_each_step():
    engine = bench()
    long = submit(engine, request(prompt(400)))
    engine.step()
    for salt in range(1, 30):
        submit(engine, request(prompt(30, salt), max_tokens=0))
    engine.step(30)
    assert min(step[long.id] for step in engine.steps) == 8
    engine.run()


def test_prompts_of_one_length_are_still_read_in_turn():
    engine = bench()
    first, _ = engine.run(request(prompt(160, 1), max_tokens=0), request(prompt(160, 2), max_tokens=0))
    assert engine.steps[:10] == [{first.id: 16}] * 10


class Costly:
    """A grammar that allows anything, and moves the test's clock as it does so."""

    cost = 5.0  # as long as five steps

    def __init__(self, executor):
        self._executor = executor

    def mask(self):
        self._executor.now += self.cost
        return b"\xff" * 16

    def advance(self, token):
        pass


def test_costly_grammars_take_turns_and_a_fifth_of_the_time():
    executor = FakeExecutor(num_blocks=400)
    engine = Bench(executor)
    costly = [submit(engine, request([1], 20, constraint=Costly(executor), ignore_eos=True)) for _ in range(10)]
    plain = submit(engine, request([2], 400, ignore_eos=True))
    engine.step(2)
    began = executor.now
    engine.step(300)
    assert max(map(len, engine.steps[2:])) == 2 and 300 < executor.now - began < 330 / 0.78
    assert len(plain.tokens) == 302 and {len(each.tokens) for each in costly} <= {2, 3}
    engine.run()
    assert all(len(each.tokens) == 20 for each in costly)
