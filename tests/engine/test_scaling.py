"""The scheduler's work in a step, counted in lines of Python so that no clock is needed."""

import sys

from tests.engine.fakes import Bench, prompt, request, submit


def lines_in_40_steps(waiting):
    bench, lines = Bench(max_num_seqs=8), 0
    for index in range(waiting):
        submit(bench, request(prompt(20, salt=index), max_tokens=6, ignore_eos=True))

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count if "/halimede/engine/" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        bench.step(40)
    finally:
        sys.settrace(before)
    return lines


def test_a_step_costs_the_same_with_a_long_queue():
    short, long = lines_in_40_steps(100), lines_in_40_steps(4000)
    assert short > 10_000 and long < 1.03 * short  # taking a request out is a binary search
