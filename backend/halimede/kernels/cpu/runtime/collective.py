"""Collectives through shared memory, for the ranks of one host. The all-reduce is a kernel like any other.

No wait times out: the supervisor ends a rank whose peer is lost.
"""

import ctypes
import mmap
import os

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from halimede.kernels.cpu.runtime.compiler import compiled, native
from halimede.kernels.cpu.runtime.simd import (
    LANES,
    Pointer,
    Ptr,
    as_bytes,
    as_floats,
    as_longs,
    load_first,
    primitive,
    store_first,
)
from halimede.kernels.cpu.runtime.waiting import announce, atomic_get, wait_while

_SIGNALS = 4096  # bytes before the data
_SLOT = 1 << 19  # bytes of one rank's part in one round of a sum
_RING = 1 << 23
_PIECE = 1 << 18  # a channel's reader may start after this many bytes
_SUM_BYTES = _SIGNALS + 2 * _SLOT  # a count of rounds, then a slot for the even ones and one for the odd
_CHANNEL_BYTES = _SIGNALS + _RING  # counts of the bytes written and read, then the ring
_RANK_BYTES = _SUM_BYTES + 2 * _CHANNEL_BYTES  # untouched pages cost nothing


def all_reduce(start: int, stop: int, _: int, __: Ptr, rows: Ptr, width: int, first: int, rank: int, size: int) -> None:
    _sum(rows + start * width, (stop - start) * width, first, rank, size)


def _all_reduce_at(address: int, count: int, first: int, rank: int, size: int) -> None:
    _sum(as_floats(address), count, first, rank, size)


@native
def _sum(values: Ptr, count: int, first: int, rank: int, size: int) -> None:
    """Adds in rank order. No rank gets two rounds ahead of another, so no slot is rewritten while it is read."""
    rounds = as_longs(first + rank * _RANK_BYTES)
    for start in range(0, count, _SLOT // 4):
        length, done = min(_SLOT // 4, count - start), atomic_get(rounds)
        slots = first + _SIGNALS + done % 2 * _SLOT
        _copy(as_bytes(slots + rank * _RANK_BYTES), as_bytes(values + start), 4 * length)
        announce(rounds, 1)
        for other in range(size):
            wait_while(as_longs(first + other * _RANK_BYTES), done)
        for index in range(0, length, LANES):
            total = load_first(as_floats(slots) + index, length - index)
            for other in range(1, size):
                total = total + load_first(as_floats(slots + other * _RANK_BYTES) + index, length - index)
            store_first(values + (start + index), length - index, total)


def _transfer(channel: int, writing: int, address: int, rows: int, row_bytes: int, stride: int) -> None:
    mine, theirs = as_longs(channel + 128 * (1 - writing)), as_longs(channel + 128 * writing)
    lead = writing * _RING  # how far this side may be ahead of the other
    for row in range(rows):
        at, end = address + row * stride, address + row * stride + row_bytes
        while at < end:
            position = atomic_get(mine)
            wait_while(theirs, position - lead)
            length = min(end - at, atomic_get(theirs) + lead - position, _RING - position % _RING, _PIECE)
            ring = channel + _SIGNALS + position % _RING
            _copy(as_bytes(ring if writing else at), as_bytes(at if writing else ring), length)
            announce(mine, length)
            at += length


@primitive(types.none, Pointer, Pointer, types.int64)
def _copy(b: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    cgutils.raw_memcpy(b, target, source, size, 1)


class Region:
    """The memory that a replica's ranks on one host share. It has no name, so it ends with the last of them."""

    def __init__(self, descriptor: int, ranks: list[int]) -> None:
        os.ftruncate(descriptor, len(ranks) * _RANK_BYTES)
        self.ranks = ranks
        self._map = mmap.mmap(descriptor, 0)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._all_reduce = compiled(_all_reduce_at, *[types.int64] * 5).ctypes
        self._transfer = compiled(_transfer, *[types.int64] * 6).ctypes

    def summing(self, stage: range, rank: int) -> tuple[int, int, int]:
        """The last arguments of the `all_reduce` kernel."""
        return self._home(stage[0]), stage.index(rank), len(stage)

    def all_reduce(self, rows: torch.Tensor, summing: tuple[int, int, int]) -> None:
        self._all_reduce(rows.data_ptr(), rows.numel(), *summing)

    def move(self, rows: torch.Tensor, sender: int, channel: int, writing: bool) -> None:
        """Write to, or read from, channel 0 or 1 of `sender`. A write returns as soon as the ring has taken it."""
        count, width = (1, rows.numel()) if rows.is_contiguous() else rows.shape
        address, item = self._home(sender) + _SUM_BYTES + channel * _CHANNEL_BYTES, rows.element_size()
        self._transfer(address, writing, rows.data_ptr(), count, width * item, rows.stride(0) * item)

    def _home(self, rank: int) -> int:
        return self._base + self.ranks.index(rank) * _RANK_BYTES
