"""The responses that the gateway remembers: in memory, bounded in bytes and in age, and apart for each API key."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_ENTRY_BYTES = 400  # of Python's objects for one entry, beside its JSON


class Entry(NamedTuple):
    response: bytes  # these two are JSON
    items: bytes  # of its own input. Those of earlier turns lie with those turns
    used_at: float

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + _ENTRY_BYTES


@dataclass
class _Owned:
    entries: OrderedDict[str, Entry] = field(default_factory=OrderedDict)  # the least recently used first
    size: int = 0


class ResponseStore:
    """Thread-safe. When it is full, the owner that holds the most loses the entry that it used least recently."""

    def __init__(self, max_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_bytes, self.seconds, self._clock = max_bytes, seconds, clock
        self.size = 0
        self._owners: dict[bytes, _Owned] = {}
        self._lock = threading.Lock()

    def fits(self, size: int) -> bool:
        return size + _ENTRY_BYTES <= self.max_bytes

    def put(self, owner: bytes, name: str, response: bytes, items: bytes) -> None:
        with self._lock:
            own, entry = self._owners.setdefault(owner, _Owned()), Entry(response, items, self._clock())
            own.entries[name] = entry
            own.size, self.size = own.size + entry.size, self.size + entry.size
            while self.size > self.max_bytes:
                largest = max(self._owners.values(), key=lambda each: each.size)
                self._drop(largest, next(iter(largest.entries)))

    def get(self, owner: bytes, name: str) -> Entry | None:
        """Using an entry makes it young again."""
        with self._lock:
            own, now = self._owners.get(owner), self._clock()
            if own is None or (entry := own.entries.get(name)) is None or entry.used_at + self.seconds <= now:
                return None
            own.entries[name] = entry._replace(used_at=now)
            own.entries.move_to_end(name)
            return entry

    def delete(self, owner: bytes, name: str) -> None:
        with self._lock:
            if (own := self._owners.get(owner)) and name in own.entries:
                self._drop(own, name)

    def expire(self) -> None:
        """Frees the entries that `get` no longer gives."""
        with self._lock:
            oldest = self._clock() - self.seconds
            for owner, own in list(self._owners.items()):
                while own.entries and next(iter(own.entries.values())).used_at <= oldest:
                    self._drop(own, next(iter(own.entries)))
                if not own.entries:
                    del self._owners[owner]

    def _drop(self, own: _Owned, name: str) -> None:
        size = own.entries.pop(name).size
        own.size, self.size = own.size - size, self.size - size


class History(NamedTuple):
    """One key's part of a store."""

    store: ResponseStore
    owner: bytes = b""

    def get(self, name: str) -> Entry | None:
        return self.store.get(self.owner, name)

    def missing(self, name: str) -> str:
        """The same words whether or not another key has it."""
        if not self.store.max_bytes:
            return f"{name!r:.80} was not found, since this server stores no responses"
        causes = "It was not stored, has expired or been deleted, or was made by another server or with another key"
        return f"{name!r:.80} was not found. {causes}; send the whole conversation in input"


NO_HISTORY = History(ResponseStore(0, 0))
