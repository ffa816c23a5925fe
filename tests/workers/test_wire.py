"""What crosses a link arrives unchanged, and what is not plain data does not cross."""

import pickle
import socket
from dataclasses import fields, replace

import numpy as np
import pytest
from msgspec import msgpack

from halimede.protocol.params import SamplingParams
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan, StepResult
from halimede.workers.connection import Connection
from halimede.workers.messages import Encode, FromRank, RunStep, Stepped, ToRank


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield Connection(near, FromRank), Connection(far, ToRank | FromRank, max_bytes=1 << 16)


def test_plans_arrive_whole(ends):
    params = SamplingParams(top_k=10**30, logit_bias={7: -1.5}, temperature=1e-30, seed=2**64 - 1, watermark=True)
    sampling = SamplingMetadata(params, 2**64 - 1, 3, [1, 2, 3])
    full = StepPlan.of([Chunk(5, [3, 9], 2, [8], sampling, 1), Chunk(6, [1, 4], 0, [0], sampling, 0, 1)])
    media = {"images": [{"digest": b"d", "tokens": 4, "arrays": {}, "places": [(5, 0, 1, 2)]}], "positions": None}
    for plan in (replace(full, released=[5], swap_out=[(1, 2)], swap_in=[(3, 4)], media=media), StepPlan.of([])):
        ends[0].send(RunStep(plan))
        np.testing.assert_equal(vars_of(ends[1].receive().plan), vars_of(plan))


def vars_of(value):
    return {field.name: getattr(value, field.name) for field in fields(value)}


def test_results_and_arrays_arrive_bit_equal(ends):
    scored = PositionLogprobs(4, float(np.float32(-0.1)), 2, [(9, -1e-9), (4, float("-inf"))])
    result = StepResult(np.array([4, -1], np.int32), {0: scored}, {1: "overflow"}, 7)
    pixels = np.random.default_rng(0).random((3, 4, 5), np.float32).T
    ends[0].send(Stepped(result))
    ends[0].send(Encode(b"key", {"digest": b"", "tokens": 1, "arrays": {"pixels": pixels}, "places": []}))
    np.testing.assert_equal(vars_of(ends[1].receive().result), vars_of(result))
    array = ends[1].receive().image["arrays"]["pixels"]
    assert array.dtype == pixels.dtype and np.array_equal(array, pixels)


def masks(value):
    return msgpack.encode({"type": "StepMasks", "masks": value})


@pytest.mark.parametrize(
    "data",
    [
        masks(msgpack.Ext(1, msgpack.encode(["|O", [1], pickle.dumps(1)]))),
        masks(msgpack.Ext(1, msgpack.encode(["<f4", [9], b""]))),
        masks(msgpack.Ext(2, b"")),
        masks([1, 2]),
        msgpack.encode({"type": "Hello"}),
        msgpack.encode({"type": "Forget", "keys": [1]}),
        b"\xc1",
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=[
        "objects",
        "short array",
        "unknown extension",
        "no array",
        "unexpected",
        "mistyped",
        "no such type",
        "huge list",
    ],
)
def test_anything_else_ends_the_link(ends, data):
    ends[0].send_packed(len(data).to_bytes(4, "little") + data)
    with pytest.raises(ConnectionError, match="malformed"):
        ends[1].receive()
