"""Tells the log how far a long stage of a start has come."""

import threading
import time

from loguru import logger

QUIET_SECONDS = 2.0  # a stage that is shorter says nothing
REPEAT_SECONDS = 5.0


class Progress:
    """Thread-safe. Its lines go to the log, since a server's output is seldom a terminal."""

    def __init__(self, stage: str, total: int | None, unit: str) -> None:
        """A `unit` of MiB is counted in bytes."""
        self._stage, self._total, self._unit = stage, total, unit
        self._done = 0
        self._next_line_at = time.monotonic() + QUIET_SECONDS
        self._lock = threading.Lock()

    def advance(self, count: int = 1) -> None:
        with self._lock:
            self._done += count
            if time.monotonic() < self._next_line_at:
                return
            self._next_line_at = time.monotonic() + REPEAT_SECONDS
            scale = 2**20 if self._unit == "MiB" else 1
            of_total = f" of {self._total // scale:,}" if self._total else ""
            logger.info("{}: {:,}{} {}", self._stage, self._done // scale, of_total, self._unit)
