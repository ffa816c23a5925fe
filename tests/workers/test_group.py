"""Real rank processes on a tiny model: their results, and the ways to lose them."""

import os
import shutil
import signal
import time

import psutil
import pytest

from halimede.protocol.errors import ErrorKind, LoadError
from halimede.protocol.request import Outbox
from halimede.runner.loading import defaults
from tests.engine.fakes import Stream, request, submit
from tests.servers import START_SECONDS, alive, wait_until
from tests.workers.ranks import assert_close, long, open_engine, ranks_of, results

RANK_TIMEOUT = 4


def interrupted(engine, action):
    """A stream, after whose first token `action` is taken on the engine's thread."""
    stream = Stream()

    def read(_):
        for output in outbox.take():
            stream(output)
        if len(stream.outputs) == 1:
            action()

    engine.submit(request([5, 6, 7], 900, ignore_eos=True), outbox := Outbox(read))
    return stream.wait(START_SECONDS)


class TestTensorParallel:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny_model):
        options = {"rank_timeout": RANK_TIMEOUT, "recovery_timeout": START_SECONDS}
        with open_engine(tiny_model, tensor_parallel_size=2, **options) as engine:
            yield engine
        assert not ranks_of()

    def test_matches_one_rank_and_is_batch_invariant(self, engine, one_rank):
        together = results(engine)
        assert_close(together, one_rank)
        assert together == results(engine, together=False, salt="cold")

    def test_ranks_listen_on_loopback_only_and_outlast_idleness_and_group_signals(self, engine, one_rank):
        ranks = ranks_of()
        for rank in ranks.values():
            assert {link.laddr.ip for link in rank.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
            rank.send_signal(signal.SIGINT)
            rank.send_signal(signal.SIGTERM)
        time.sleep(RANK_TIMEOUT + 1)
        assert_close(results(engine), one_rank)
        assert ranks_of() == ranks

    def test_a_rank_is_killed_while_decoding_and_again_while_loading(self, engine, one_rank):
        before = ranks_of()
        error = interrupted(engine, before[0, 1].kill).error
        assert error.kind is ErrorKind.UNAVAILABLE and "rank 1 was killed by signal 9" in error.message
        assert not engine.ready
        kept = submit(engine, request([5]))
        wait_until(lambda: set(ranks_of().values()) - set(before.values())).pop().kill()
        assert kept.wait(START_SECONDS).error is None
        assert engine.ready and not any(map(alive, before.values()))
        assert_close(results(engine), one_rank)

    def test_a_rank_is_suspended(self, engine):
        wait_until(lambda: engine.ready, START_SECONDS)
        before = ranks_of()
        assert "rank 0 has been silent" in interrupted(engine, before[0, 0].suspend).error.message
        assert submit(engine, request([5])).wait(START_SECONDS).error is None
        assert not any(map(alive, before.values()))

    def test_only_the_engine_thread_dies(self, engine):
        def die():
            raise SystemExit

        before = ranks_of()
        assert interrupted(engine, die).error.kind is ErrorKind.UNAVAILABLE
        wait_until(lambda: not any(map(alive, before.values())))


def test_two_pipelines_start_at_once_match_one_rank_bit_for_bit_and_fail_apart(tiny_model, one_rank):
    descriptors = psutil.Process().num_fds()
    tight = {"num_blocks": 10, "swap_space": 0.01, "speculative_tokens": 3}
    with open_engine(tiny_model, pipeline_parallel_size=2, data_parallel_size=2, **tight) as engine:
        assert results(engine) == one_rank
        assert all(replica.totals.steps for replica in engine._replicas)
        assert not [file for rank in ranks_of().values() for file in rank.memory_maps() if "/dev/shm" in file.path]

        ranks_of()[1, 0].kill()
        wait_until(lambda: engine.stats().blocks_total == 10)
        assert engine.ready
        assert results(engine, salt="cold") == one_rank
    assert not ranks_of()
    assert psutil.Process().num_fds() <= descriptors


@long
def test_the_torch_kernels_shard_too(tiny_model, one_rank):
    with open_engine(tiny_model, tensor_parallel_size=2, pipeline_parallel_size=2, kernels="reference") as engine:
        assert_close(results(engine), one_rank)


def test_a_rank_that_cannot_load_stops_the_start_and_names_the_file(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(LoadError, match=r"model\.safetensors"):
        open_engine(folder, pipeline_parallel_size=2)
    assert not ranks_of()


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tensor_parallel_size": 5}, "tensor_parallel_size: .*choices are 1 to 4"),
        ({"pipeline_parallel_size": 6}, "pipeline_parallel_size: .*choices are 1 to 5"),
        ({"pipeline_parallel_size": 2, "node_rank": 1}, "node_rank: only node 0"),
    ],
)
def test_an_impossible_layout_is_refused_without_weights(tiny_model, tmp_path, layout, message):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(LoadError, match=message):
        open_engine(tmp_path, **layout)


def test_an_accelerators_only_rank_is_a_process_that_can_be_replaced(tiny_model, one_rank, monkeypatch):
    monkeypatch.setattr(defaults, "with_device_defaults", lambda config, *_: config)
    monkeypatch.setattr(defaults, "accelerator", lambda config: "cuda")
    with open_engine(tiny_model, recovery_timeout=START_SECONDS) as engine:
        (before,) = ranks_of()
        assert interrupted(engine, lambda: ranks_of()[before].kill()).error.kind is ErrorKind.UNAVAILABLE
        assert results(engine) == one_rank and engine.stats().restarts == 1


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_on_a_host_with_numa_nodes_each_rank_keeps_to_its_own(tiny_model, monkeypatch):
    nodes = [frozenset([core]) for core in sorted(os.sched_getaffinity(0))[:2]]
    monkeypatch.setattr("halimede.workers.process.numa_nodes", lambda: nodes)
    with open_engine(tiny_model, tensor_parallel_size=2, threads=1):
        assert sorted(rank.cpu_affinity() for rank in ranks_of().values()) == [sorted(node) for node in nodes]
