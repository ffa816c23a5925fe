"""Moves weights out of their memory while the engine sleeps, and back. The tensors stay the same objects."""

import ctypes
import io
import mmap
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halimede.config.caches import cache_home
from halimede.protocol.errors import LoadError
from halimede.runner.model import short_of_memory


class ParkedWeights:
    """A device's go to host memory. The host's own go to a file that has no name, and so ends with the process."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Raises LoadError, with the weights still where they were."""
        self._spans = _spans([tensor for tensor in tensors if tensor.device.type == "cpu"])
        storages = {tensor.untyped_storage() for tensor in tensors if tensor.device.type != "cpu"}
        self._copies = [(storage, storage.cpu()) for storage in storages]
        self._file: Any = io.BytesIO()
        try:
            with ExitStack() as on_failure:
                if self._spans:
                    cache_home().mkdir(parents=True, exist_ok=True)
                    self._file = on_failure.enter_context(tempfile.TemporaryFile(dir=cache_home()))
                self._file.writelines(span.data for span in self._spans)
                self._file.flush()
                on_failure.pop_all()
        except OSError as error:
            raise LoadError(f"{cache_home()} cannot take the weights ({error.strerror}); sleep at level 2") from None
        for span in self._spans:
            _release(span)
        for storage in storages:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, copy in self._copies:
            with short_of_memory("the weights", "free the device before waking the engine"):
                storage.resize_(copy.nbytes())
            storage.copy_(copy)
        self._file.seek(0)
        for span in self._spans:
            if self._file.readinto(span.data) != len(span):
                raise LoadError("the file that held the weights has been cut short")
        self.close()

    def close(self) -> None:
        self._file.close()
        self._spans, self._copies = [], []


def _spans(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The bytes in use of each allocation. An arena is taken as one, so that it gets its huge pages back."""
    used: dict[torch.UntypedStorage, tuple[int, int]] = {}
    for tensor in tensors:
        storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
        first, end = used.get(storage, (start, start))
        used[storage] = min(first, start), max(end, start + tensor.nbytes)
    return [
        torch.empty(0, dtype=torch.uint8).set_(storage).numpy()[first:end] for storage, (first, end) in used.items()
    ]


def _release(span: np.ndarray) -> None:
    """Its whole pages go back to the system."""
    start = span.ctypes.data + -span.ctypes.data % mmap.PAGESIZE
    size = (span.ctypes.data + len(span) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
