"""What a tier is, and the one in host memory."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

Parts = Sequence[np.ndarray]
"""A page's bytes, in contiguous runs."""


class Tier(ABC):
    """One thread reads and another writes. It raises nothing: a page that it loses is computed again."""

    seconds_per_byte = 0.0  # of reading, as last measured

    @abstractmethod
    def has(self, key: bytes) -> bool: ...

    @abstractmethod
    def read(self, key: bytes, parts: Parts) -> bool:
        """Fills them. After False, they hold nothing of use."""

    @abstractmethod
    def touch(self, key: bytes) -> bool:
        """Makes the page the last to be dropped, if it is there."""

    @abstractmethod
    def write(self, key: bytes, parts: Parts) -> None: ...

    @abstractmethod
    def clear(self) -> None: ...


class HostTier(Tier):
    def __init__(self, limit: int) -> None:
        self._limit, self._bytes, self._lock = limit, 0, threading.Lock()
        self._pages: OrderedDict[bytes, np.ndarray] = OrderedDict()  # the least recently used first

    def has(self, key: bytes) -> bool:
        return key in self._pages

    def read(self, key: bytes, parts: Parts) -> bool:
        if (page := self._pages.get(key)) is None:
            return False
        start = 0
        for part in parts:
            part[:] = page[start : start + len(part)]
            start += len(part)
        return True

    def touch(self, key: bytes) -> bool:
        with self._lock:
            if found := key in self._pages:
                self._pages.move_to_end(key)
            return found

    def write(self, key: bytes, parts: Parts) -> None:
        if (size := sum(map(len, parts))) > self._limit or key in self._pages:
            return
        with self._lock:
            while self._bytes + size > self._limit:
                self._bytes -= len(self._pages.popitem(last=False)[1])
            self._pages[key] = np.concatenate(parts)
            self._bytes += size

    def clear(self) -> None:
        with self._lock:
            self._pages.clear()
            self._bytes = 0
