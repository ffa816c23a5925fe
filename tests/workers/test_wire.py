"""What crosses a link arrives unchanged, and what is not plain data does not cross."""

import pickle
import socket

import msgpack
import numpy as np
import pytest

from halimede.protocol.params import SamplingParams
from halimede.protocol.request import PositionLogprobs
from halimede.protocol.step import Chunk, ChunkResult, SamplingMetadata, StepPlan
from halimede.workers.connection import Connection
from halimede.workers.wire import PlanReader, PlanWriter, read_results, write_results


@pytest.fixture
def ends():
    near, far = socket.socketpair()
    with near, far:
        yield Connection(near), Connection(far, max_bytes=1 << 16)


def test_plans_arrive_whole_and_settings_travel_once(ends):
    writer, reader = PlanWriter(), PlanReader()
    params = SamplingParams(top_k=10**30, logit_bias={7: -1.5}, temperature=1e-30, seed=2**64 - 1, watermark=True)
    sampling = SamplingMetadata(params, 2**64 - 1, 3, [1, 2, 3], [2], b"\x00\xff")
    chunks = [Chunk(5, [3, 9], 2, [8], sampling, 1, []), Chunk(6, [1], 0, [0], None, 0, [4], 2)]
    carried = []
    for released in ([], [], [5]):
        plan = StepPlan(chunks, released, [(1, 2)], [(3, 4)], {"images": [{"digest": b"d"}], "positions": None})
        ends[0].send(writer.write(plan))
        (values,) = ends[1].receive()
        carried.append("watermark" in str(values))
        assert reader.read(values) == plan
    assert carried == [True, False, True]


def test_results_and_arrays_arrive_bit_equal(ends):
    scored = PositionLogprobs(4, float(np.float32(-0.1)), 2, [(9, -1e-9), (4, float("-inf"))])
    results = [ChunkResult([4], [scored], []), ChunkResult(error="overflow")]
    pixels = np.random.default_rng(0).random((3, 4, 5), np.float32).T
    ends[0].send(write_results(results), pixels)
    values, array = ends[1].receive()
    assert read_results(values) == results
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
