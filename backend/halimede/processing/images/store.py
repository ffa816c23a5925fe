"""Bounds the pixels that open requests hold. A request of a kilobyte can become a hundred megabytes of tiles."""

import gc
import threading
import time
from weakref import WeakValueDictionary

import numpy as np

from halimede.protocol.errors import ErrorKind, RequestError


class PixelStore:
    """Thread-safe. Requests with the same piece share it, and it goes when the last of them does."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._pieces: WeakValueDictionary[bytes, np.ndarray] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._collected_at = 0.0

    @property
    def held(self) -> int:
        with self._lock:
            return sum(pixels.nbytes for pixels in self._pieces.values())

    def keep(self, digest: bytes, pixels: np.ndarray) -> np.ndarray:
        with self._lock:
            return self._pieces.setdefault(digest, pixels)

    def need_room(self) -> None:
        if self.held > self.limit and time.monotonic() > self._collected_at + 1:
            self._collected_at = time.monotonic()
            gc.collect()  # a failed request lingers in a cycle with its traceback
        if self.held > self.limit:
            raise RequestError(ErrorKind.OVERLOADED, f"the images of open requests fill their {self.limit >> 20} MiB")
