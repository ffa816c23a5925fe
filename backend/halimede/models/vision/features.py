"""Encodes images on a thread beside the steps, and keeps their features until the scheduler says to drop them."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from halimede.kernels import torch_threads
from halimede.kernels.staging import select_device


class FeatureCache:
    def __init__(self, encode: Callable[[dict[str, Any]], Tensor], device: torch.device) -> None:
        self._encode, self._torch_threads = encode, torch_threads.count()
        self._thread = ThreadPoolExecutor(1, "halimede-encoder", select_device, (device,))
        self._entries: dict[bytes, Future[Tensor | None]] = {}

    def encode(self, key: bytes, arrays: dict[str, Any], done: Callable[[str | None], None]) -> None:
        errors: list[str | None] = [None]

        def run() -> Tensor | None:
            try:
                if torch.get_num_threads() != self._torch_threads:
                    torch.set_num_threads(self._torch_threads)
                return self._encode(arrays)
            except Exception as error:  # such as running out of memory, which spoils nothing but this image
                errors[0] = f"{type(error).__name__}: {error!s:.300}"
                return None

        self._entries[key] = future = self._thread.submit(run)
        future.add_done_callback(lambda _: done(errors[0]))

    def get(self, key: bytes) -> Tensor | None:
        """The image's features, or None if they are another rank's to add."""
        return self._entries[key].result() if key in self._entries else None

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if future := self._entries.pop(key, None):
                future.cancel()

    def clear(self) -> None:
        """It waits for an image that is being encoded."""
        self.forget(list(self._entries))
        self._thread.submit(int).result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._entries.clear()
