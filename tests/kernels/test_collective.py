"""The shared-memory collectives. They release the GIL, so threads stand in for the ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from halimede.kernels.cpu.runtime.collective import Region


@pytest.fixture
def regions():
    descriptor = os.memfd_create("test")
    yield {rank: Region(descriptor, [2, 3, 4, 5]) for rank in (2, 3, 4, 5)}
    os.close(descriptor)


def test_all_reduce_adds_in_rank_order_at_every_size(regions):
    stage, generator = range(3, 6), torch.Generator().manual_seed(0)
    shapes = [(1, 1), (3, 7), (700, 577), *[(2, 64)] * 200]  # the third takes several rounds
    parts = {rank: [torch.randn(shape, generator=generator) * 10**rank for shape in shapes] for rank in stage}
    expected = [(a + b) + c for a, b, c in zip(*parts.values(), strict=True)]

    def run(rank):
        for rows in parts[rank]:
            regions[rank].all_reduce(rows, regions[rank].summing(stage, rank))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, stage))
    assert all(torch.equal(ours, right) for rank in stage for ours, right in zip(parts[rank], expected, strict=True))


def test_a_channel_keeps_order_past_its_capacity_and_fills_columns(regions):
    sent = [torch.rand(rows, 1001) for rows in (1, 3000, 5, 1500)]  # the second is larger than the ring
    wholes = [torch.zeros(len(rows), 1100) for rows in sent]
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: [regions[4].move(rows, 4, 1, writing=True) for rows in sent])
        for whole in wholes:
            regions[2].move(whole[:, 99:], 4, 1, writing=False)
    for whole, rows in zip(wholes, sent, strict=True):
        assert torch.equal(whole[:, 99:], rows) and not whole[:, :99].any()
