"""What the tests of rank processes share."""

import contextlib
import random

import psutil
import pytest

from halimede.config.engine import EngineConfig
from halimede.llm.assemble import start_engine
from tests.engine.fakes import request, submit
from tests.servers import START_SECONDS, alive

long = pytest.mark.long


def ranks_of(pid=None):
    """{(replica, rank): process} of the live ranks below a process."""
    found = {}
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "halimede.workers.rank" in (words := process.cmdline()) and alive(process):
                found[tuple(int(word.partition("=")[2]) for word in words[-2:])] = process
    return found


def settings(model, **changes):
    return {"model": str(model), "kv_cache_dtype": "float32", "num_blocks": 128, "max_num_batched_tokens": 48} | changes


def open_engine(model, **changes):
    return contextlib.closing(start_engine(EngineConfig(**settings(model, **changes))))


def workload():
    rng = random.Random(0)
    controls = [{"temperature": 0}, {"top_k": 20}, {"temperature": 0, "repetition_penalty": 1.3, "prompt_logprobs": 1}]
    return [
        request(rng.choices(range(1003), k=length), 12, ignore_eos=True, logprobs=2, **controls[index % 3])
        for index, length in enumerate((1, 5, 16, 33, 70, 130))
    ]


def results(engine, together=True, salt=None):
    streams = []
    for one in workload():
        one.cache_salt = salt
        streams.append(submit(engine, one))
        if not together:
            streams[-1].wait(START_SECONDS)
    return [stream.wait(START_SECONDS).result for stream in streams]


def assert_close(ours, theirs):
    for (tokens, *scores), (expected_tokens, *expected) in zip(ours, theirs, strict=True):
        assert tokens == expected_tokens
        for found, right in zip(scores, expected, strict=True):
            assert [one.logprob for one in found] == pytest.approx([one.logprob for one in right], abs=1e-3)
