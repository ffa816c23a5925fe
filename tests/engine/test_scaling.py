"""What a step sends to the ranks does not grow with the context."""

from halimede.workers.connection import pack
from halimede.workers.messages import RunStep
from tests.engine.fakes import Bench, FakeExecutor, prompt, request, submit


def plan_bytes(streams, context):
    """Of a step in which every stream decodes."""
    executor, sizes = FakeExecutor(4096, pending_tokens=True), []
    bench, send = Bench(executor, max_num_batched_tokens=10**5), executor.submit
    executor.submit = lambda plan, masks: (sizes.append(len(pack(RunStep(plan)))), send(plan, masks))
    for index in range(streams):
        submit(bench, request(prompt(context, salt=index), 99, ignore_eos=True, repetition_penalty=1.2))
    bench.step(4)
    return sizes[-1]


def test_a_decode_step_sends_nothing_of_the_context():
    assert plan_bytes(40, 20) == plan_bytes(40, 340) < 40 * 32
