"""Slow work that runs on every rank, beside the steps. Each kind names the type of a rank's result."""

from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct

from halimede.protocol.errors import LoadError
from halimede.protocol.weights import WeightUpdate

Result = TypeVar("Result")

JobDone = Callable[[str | None, list[Result]], None]
"""Takes the cause if the job failed, and else each rank's result."""


def answer(work: Callable[[], Result], done: JobDone[Result]) -> None:
    """Does one rank's part of a job. Whatever goes wrong fails only that job."""
    try:
        result = work()
    except LoadError as error:
        done(str(error), [])
    except Exception as error:
        done(f"{type(error).__name__}: {error!s:.400}", [])
    else:
        done(None, [result])


class Job(Struct, Generic[Result], tag=True):
    pass


class LoadAdapter(Job[list[str]]):
    """Gives the adapter's modules that the rank does not have."""

    path: str
    digest: bytes
    slot: int | None  # None only checks it against the model


class CacheDescription(Struct, tag=True):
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


class Page(NamedTuple):
    key: bytes
    blocks: list[int]


class PageCosts(Struct, tag=True):
    seconds: list[float | None]  # to fetch one block of each page. None if no tier has it


class FindPages(Job[PageCosts]):
    keys: list[bytes]


class FetchPages(Job[int]):
    """From the cache tiers, in order. Gives how many it read before the first that it could not."""

    pages: list[Page]


class StorePages(Job[int]):
    """Gives how many were new."""

    pages: list[Page]


class ClearPages(Job[int]):
    pass


class Residency(Job[int]):
    """Which weights the ranks are to have and where, and whether they have a KV cache. Its contents are lost."""

    update: WeightUpdate | None = None
    weights: Literal["device", "host", "none"] = "device"
    cache: bool = True


class JoinTrainer(Job[int]):
    address: str
    port: int
    first_rank: int  # of this replica, in the trainer's group
    world_size: int
    backend: str


class ReceiveTensors(Job[int]):
    """The first rank writes them to `folder`, if there is one."""

    tensors: list[tuple[str, str, list[int]]]  # name, type and shape
    folder: str | None
    spare: str | None  # see PartWriter


AnyJob = (
    LoadAdapter
    | DescribeCache
    | ReceiveBlocks
    | FindPages
    | FetchPages
    | StorePages
    | ClearPages
    | Residency
    | JoinTrainer
    | ReceiveTensors
)
AnyResult = list[str] | CacheDescription | PageCosts | int
