"""What crosses a link arrives unchanged, and what is not plain data does not cross."""

import pickle
import socket
from dataclasses import fields, replace

import msgpack
import numpy as np
import pytest

from halimede.protocol.params import SamplingParams
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan, StepResult
from halimede.workers.connection import Connection
from halimede.workers.wire import read_plan, read_result, write_plan, write_result


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield Connection(near), Connection(far, max_bytes=1 << 16)


def test_plans_arrive_whole(ends):
    params = SamplingParams(top_k=10**30, logit_bias={7: -1.5}, temperature=1e-30, seed=2**64 - 1, watermark=True)
    sampling = SamplingMetadata(params, 2**64 - 1, 3, (1, 2, 3))
    full = StepPlan.of([Chunk(5, [3, 9], 2, [8], sampling, 1), Chunk(6, [1, 4], 0, [0], None, 0, 1)])
    media = {"images": [{"digest": b"d"}], "positions": None}
    for plan in (replace(full, released=[5], swap_out=[(1, 2)], swap_in=[(3, 4)], media=media), StepPlan.of([])):
        ends[0].send(write_plan(plan))
        np.testing.assert_equal(vars_of(read_plan(*ends[1].receive())), vars_of(plan))


def vars_of(value):
    return {field.name: getattr(value, field.name) for field in fields(value)}


def test_results_and_arrays_arrive_bit_equal(ends):
    scored = PositionLogprobs(4, float(np.float32(-0.1)), 2, [(9, -1e-9), (4, float("-inf"))])
    result = StepResult(np.array([4, -1], np.int32), {0: scored}, {1: "overflow"}, 7)
    pixels = np.random.default_rng(0).random((3, 4, 5), np.float32).T
    ends[0].send(write_result(result), pixels)
    values, array = ends[1].receive()
    np.testing.assert_equal(vars_of(read_result(values)), vars_of(result))
    assert array.dtype == pixels.dtype and np.array_equal(array, pixels)


@pytest.mark.parametrize(
    "data",
    [
        msgpack.packb(msgpack.ExtType(1, msgpack.packb(["|O", [1], pickle.dumps(1)]))),
        msgpack.packb(msgpack.ExtType(1, msgpack.packb(["<f4", [9], b""]))),
        msgpack.packb(msgpack.ExtType(2, b"")),
        b"\xc1",
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=["objects", "short array", "unknown extension", "no such type", "huge list"],
)
def test_anything_else_ends_the_link(ends, data):
    ends[0].send_packed(data)
    with pytest.raises(ConnectionError, match="malformed"):
        ends[1].receive()
