"""Tells all the parts of a replica that it is broken."""

import threading
from collections.abc import Callable


class Fuse:
    """Ends one life of a replica. Whoever finds it broken blows the fuse, and the first reason stands."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._blown = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []

    def blow(self, reason: str) -> None:
        with self._lock:
            self.reason = self.reason or reason
            callbacks, self._callbacks = self._callbacks, []
        self._blown.set()
        for callback in callbacks:
            callback()

    def on_blow(self, callback: Callable[[], None]) -> None:
        """Have `callback` called once, on the thread that blows the fuse, or now if it is blown."""
        with self._lock:
            if self.reason is None:
                self._callbacks.append(callback)
                return
        callback()

    def wait(self, seconds: float | None = None) -> bool:
        return self._blown.wait(seconds)
