"""Slow work that runs on every rank, beside the steps. Each kind names the type of a rank's result."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

Result = TypeVar("Result")

JobDone = Callable[[str | None, list[Result]], None]
"""Takes the cause if the job failed, and else each rank's result."""


class Job(Struct, Generic[Result], tag=True):
    pass


class LoadAdapter(Job[list[str]]):
    """Gives the adapter's modules that the rank does not have."""

    path: str
    digest: bytes
    slot: int | None  # None only checks it against the model


class CacheDescription(Struct):
    facts: dict[str, str]  # that must be the same on a server that reads it
    region: bytes  # where its blocks lie


class DescribeCache(Job[CacheDescription]):
    pass


class PageCopy(NamedTuple):
    group: int
    theirs: list[int]  # the page's blocks
    ours: list[int]


class ReceiveBlocks(Job[int]):
    """Reads pages from another server. Gives the number of bytes."""

    regions: bytes  # those of its ranks, as a compressed list
    position: int  # at which the pages end
    pages: list[PageCopy]


AnyJob = LoadAdapter | DescribeCache | ReceiveBlocks
AnyResult = list[str] | CacheDescription | int
