"""The engine's threads against a fake model: admission, cancellation, deadlines, replicas and supervision."""

import random
import threading
import time

import numpy as np
import pytest

from halimede.protocol.errors import DeviceLost, ErrorKind, InvalidRequest, LoadError, RequestError
from halimede.protocol.request import FinishReason, Media, Outbox
from tests.engine.fakes import (
    BLOCK,
    VOCAB,
    FakeExecutor,
    Gate,
    alone,
    assert_clean,
    fake_engine,
    prompt,
    request,
    submit,
    wait_until,
)


@pytest.fixture
def start():
    engines = []

    def start(*executors, **settings):
        engines.append(fake_engine(*executors, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def held(start, *later, **settings):
    """An engine that is inside the first step of its only running request."""
    gate = Gate(executor := FakeExecutor())
    engine = start(executor, *later, **settings)
    running = submit(engine, request(prompt(4)))
    assert gate.reached.wait(30)
    return engine, gate, running


@pytest.mark.parametrize(
    ("field", "bad"),
    [
        ("prompt", request([1, -1])),
        ("prompt", request([VOCAB])),
        ("prompt", request([])),
        ("prompt", request([1.5])),
        ("prompt", request(prompt(512))),
        ("prompt", request([1], media=[Media(0, 2, b"", {})])),
        ("stop_token_ids", request([1], stop_token_ids=[VOCAB])),
        ("logit_bias", request([1], logit_bias={VOCAB: 1})),
        ("min_tokens", request([1], 2, min_tokens=3)),
        ("priority", request([1], priority="high")),
        ("timeout", request([1], timeout=float("nan"))),
        ("cache_salt", request([1], cache_salt=7)),
    ],
)
def test_a_bad_request_is_refused_by_field_and_its_neighbour_is_untouched(start, field, bad):
    engine, gate, neighbour = held(start)
    with pytest.raises(InvalidRequest) as refusal:
        submit(engine, bad)
    gate.open()
    assert refusal.value.field == field
    assert neighbour.result == alone(neighbour.request)


def test_the_caller_may_reuse_its_prompt_and_params(start):
    engine, gate, _ = held(start)
    reused = request(prompt(9), stop_token_ids=[95])
    expected = alone(reused)
    reused.prompt = np.array(reused.prompt)
    stream = submit(engine, reused)
    reused.prompt[:], reused.params.temperature = 0, 0
    gate.open()
    assert stream.result == expected


@pytest.mark.parametrize(("truncation", "kept"), [("cut_end", slice(0, 10)), ("cut_start", slice(20, 30))])
def test_truncation(start, truncation, kept):
    engine = start(truncation=truncation, max_input_len=10)
    stream = submit(engine, request(prompt(30), media=[Media(kept.start + 2, kept.start + 4, b"cat", {})]))
    assert stream.result == alone(request(prompt(30)[kept], media=[Media(2, 4, b"cat", {})]))
    assert stream.outputs[0].prompt_tokens == 10
    with pytest.raises(InvalidRequest, match="image"):
        submit(engine, request(prompt(30), media=[Media(9, 21, b"cat", {})]))


@pytest.mark.parametrize(
    ("length", "max_tokens", "made", "finish"),
    [
        (4, 100, 5, FinishReason.OUTPUT_LIMIT),
        (4, None, 5, FinishReason.OUTPUT_LIMIT),
        (509, None, 3, FinishReason.SEQUENCE_LIMIT),
        (509, 4, 3, FinishReason.SEQUENCE_LIMIT),
        (509, 3, 3, FinishReason.OUTPUT_LIMIT),
        (512, 0, 0, FinishReason.OUTPUT_LIMIT),
    ],
)
def test_limits(start, length, max_tokens, made, finish):
    stream = submit(start(max_output_len=5), request(prompt(length), max_tokens)).wait()
    assert (len(stream.tokens), stream.outputs[-1].finish) == (made, finish)


def test_requests_without_a_seed_differ(start):
    engine = start()
    first, second = (submit(engine, request([1], 20, seed=None)).result for _ in range(2))
    assert first != second


def test_a_full_queue_refuses_at_once_and_waiting_requests_end_on_time_during_a_step(start):
    engine, gate, running = held(start, max_queue_size=3)
    patient, late, unwanted = (submit(engine, request([1], timeout=timeout)) for timeout in (1e300, 0.5, None))
    with pytest.raises(RequestError) as refusal:
        submit(engine, request([1]))
    engine.cancel(unwanted.id)
    kinds = refusal.value.kind, late.error.kind, unwanted.error.kind
    assert kinds == (ErrorKind.OVERLOADED, ErrorKind.DEADLINE, ErrorKind.CANCELLED)
    assert (engine.stats().waiting, engine.stats().running) == (1, 1)
    gate.open()
    assert all(stream.result == alone(stream.request) for stream in (running, patient))


def test_a_deadline_ends_a_running_request(start):
    executor = FakeExecutor()
    executor.before_collect = lambda: time.sleep(0.01)
    assert submit(start(executor), request([1], 500, timeout=0.05)).error.kind is ErrorKind.DEADLINE


def test_a_thousand_cancellations_in_every_state_leave_nothing(start):
    engine, rng = start(FakeExecutor(12, depth=2), max_num_batched_tokens=24, speculative_tokens=2), random.Random(0)
    streams = []
    for _ in range(50):
        batch = [submit(engine, request(prompt(rng.randint(1, 40), n % 3), rng.choice([1, 40]))) for n in range(20)]
        for stream in rng.sample(batch, 20):
            if rng.random() < 0.2:
                stream.began.wait(0.002)
            engine.cancel(stream.id)
        streams += batch
    for stream in streams:
        assert stream.error is None or stream.error.kind is ErrorKind.CANCELLED
        assert stream.tokens == alone(stream.request)[0][: len(stream.tokens)]
    assert_clean(engine._replicas[0].scheduler, engine._queue)
    assert engine.stats().blocks_used == 0


def test_a_reader_that_raises_ends_only_its_own_request(start):
    engine, gate, neighbour = held(start)
    engine.submit(request([1], 400), Outbox(lambda output: 1 / 0))
    gate.open()
    assert neighbour.result == alone(neighbour.request)
    assert engine.stats().running == 0


def test_an_idle_engine_sleeps(start):
    engine = start()
    submit(engine, request([1], timeout=1000)).wait()
    wait_until(lambda: engine._replicas[0]._busy_since is None)
    clocks = [time.pthread_getcpuclockid(t.ident) for t in threading.enumerate() if t.name.startswith("halimede-")]
    before = sum(map(time.clock_gettime, clocks))
    time.sleep(0.2)
    assert len(clocks) >= 3 and sum(map(time.clock_gettime, clocks)) - before < 0.005


def test_a_failed_load_raises_its_own_error_and_closes_the_other_replicas():
    other = FakeExecutor()
    with pytest.raises(LoadError, match="no such file"):
        fake_engine(other, LoadError("no such file"), data_parallel_size=2)
    assert other.closed


@pytest.mark.parametrize("error", [RuntimeError("device lost"), SystemExit("device lost")])
def test_a_dead_step_thread_fails_started_requests_keeps_the_rest_and_comes_back(start, error):
    engine, gate, running = held(start, LoadError("still busy"), FakeExecutor())
    waiting = submit(engine, request([1]))
    gate.open(error)
    assert running.error.kind is ErrorKind.UNAVAILABLE and "device lost" in running.error.message
    assert waiting.result == alone(waiting.request)
    assert engine.ready and not engine.dead and engine.stats().restarts == 1


def test_a_hung_step_fails_its_requests_once_and_service_returns(start):
    engine, gate, running = held(start, FakeExecutor(), step_timeout=0.5)
    assert "step_timeout" in running.error.message
    later = submit(engine, request([1]))
    assert later.result == alone(later.request)
    assert engine.dead
    gate.open()
    wait_until(lambda: not engine.dead)
    assert len(running.outputs) == 1


def test_waiting_requests_are_given_up_when_service_stays_away(start):
    engine, gate, _ = held(start, *[LoadError("no device")] * 3, FakeExecutor(), recovery_timeout=0)
    waiting = submit(engine, request([1]))
    gate.open(RuntimeError("no device"))
    assert waiting.error.kind is ErrorKind.UNAVAILABLE and "no device" in waiting.error.message
    wait_until(lambda: engine.ready)
    assert submit(engine, request([1])).error is None


def test_a_cache_that_comes_back_smaller_fails_only_what_no_longer_fits(start):
    engine, gate, _ = held(start, FakeExecutor(2))
    large, small = submit(engine, request(prompt(100))), submit(engine, request([1]))
    gate.open(RuntimeError())
    assert "too small" in large.error.message and small.error is None


def test_replicas_share_the_load_and_keep_their_prefixes(start):
    executors = [FakeExecutor(), FakeExecutor()]
    gates = [Gate(executor) for executor in executors]
    engine, streams = start(*executors, data_parallel_size=2), []
    for salt in range(2):
        streams.append(submit(engine, request(prompt(10 * BLOCK + 1, salt))))
        wait_until(lambda: engine.stats().running == len(streams))
    for gate in gates:
        assert gate.reached.wait(30)
        gate.open()
    assert all(stream.result == alone(stream.request) for stream in streams)
    for salt in (0, 0, 1, 0, 1, 1):
        assert submit(engine, request(prompt(10 * BLOCK + 1, salt))).wait().outputs[0].cached_tokens == 10 * BLOCK


def test_a_burst_is_split_between_replicas_and_all_of_it_ends(start):
    executors = [FakeExecutor(9), FakeExecutor(9)]
    for executor in executors:
        executor.before_collect = lambda: time.sleep(0)
    engine = start(*executors, data_parallel_size=2)
    streams = [submit(engine, request(prompt(20, salt), 20)) for salt in range(60)]
    assert all(stream.result == alone(stream.request) for stream in streams)
    assert all(executor.rows for executor in executors)


def test_a_dead_replica_leaves_the_other_serving(start):
    first = FakeExecutor()
    engine = start(first, FakeExecutor(), *[LoadError("gone")] * 20, data_parallel_size=2, recovery_timeout=0)
    first.fuse.blow("rank 0 was killed")
    wait_until(lambda: first.closed)
    streams = [submit(engine, request(prompt(5, salt))) for salt in range(8)]
    assert all(stream.result == alone(stream.request) for stream in streams)
    assert engine.ready and engine.stats().blocks_total == 64


def test_close_drains_then_refuses(start):
    engine, gate, running = held(start)
    waiting = submit(engine, request([1]))
    closing = threading.Thread(target=engine.close, args=(30,))
    closing.start()
    wait_until(lambda: not engine.ready)
    with pytest.raises(RequestError, match="shutting down"):
        submit(engine, request([1]))
    gate.open()
    closing.join()
    assert running.error is None and waiting.error is None


def test_close_fails_what_is_still_open(start):
    executor = FakeExecutor()
    executor.before_collect = lambda: time.sleep(0.01)
    engine = start(executor, max_num_seqs=1)
    streams = [submit(engine, request([1], 500)) for _ in range(2)]
    assert streams[0].began.wait(30)
    engine.close()
    assert [stream.error.kind for stream in streams] == [ErrorKind.UNAVAILABLE] * 2
    assert executor.closed


def test_a_device_that_cannot_be_used_again_asks_for_a_new_process(start):
    gate = Gate(executor := FakeExecutor())
    engine = start(executor, DeviceLost("cuda:0 is unusable"))
    stream = submit(engine, request([1]))
    assert gate.reached.wait(30) and not engine.dead
    gate.open(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert stream.error.kind is ErrorKind.UNAVAILABLE
    wait_until(lambda: engine.dead)
