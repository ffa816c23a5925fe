"""The scheduler's work in a step, counted in lines of Python so that no clock is needed."""

import sys

from halimede.workers.connection import pack
from halimede.workers.wire import write_plan
from tests.engine.fakes import Bench, FakeExecutor, prompt, request, submit


def lines_in(bench, steps):
    lines = 0

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count if "/halimede/engine/" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(count)
    try:
        bench.step(steps)
    finally:
        sys.settrace(before)
    return lines


def lines_in_40_steps(waiting):
    bench = Bench(max_num_seqs=8)
    for index in range(waiting):
        submit(bench, request(prompt(20, salt=index), max_tokens=6, ignore_eos=True))
    return lines_in(bench, 40)


def test_a_step_costs_the_same_with_a_long_queue():
    short, long = lines_in_40_steps(100), lines_in_40_steps(4000)
    assert short > 10_000 and long < 1.03 * short  # taking a request out is a binary search


def decode_step(streams, context):
    """The lines that the engine runs in a step in which every stream decodes, and the bytes of its plan."""
    executor, sizes = FakeExecutor(4096, pending_tokens=True), []
    bench, send = Bench(executor, max_num_batched_tokens=10**5), executor.submit
    executor.submit = lambda plan: (sizes.append(len(pack(write_plan(plan)))), send(plan))
    for index in range(streams):
        submit(
            bench, request(prompt(context, salt=index), 99, ignore_eos=True, repetition_penalty=1.2)
        ).outbox.listening = False
    bench.step(3)
    return lines_in(bench, 1), sizes[-1]


def test_a_decode_step_runs_no_line_for_each_stream_and_sends_nothing_of_the_context():
    (few, _), (many, short), (_, long) = decode_step(2, 20), decode_step(40, 20), decode_step(40, 340)
    assert few == many and short == long < 40 * 32
