"""Keeps a rank's packed weights on disk, so that the next start only reads them.

A file is the tensors in the order in which they were packed, a JSON index, and the index's length. Its name is a digest
of all that they were made from, so a stale file is never opened. It appears only when it is complete.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from loguru import logger

from halimede.config.caches import cache_home, code_digest
from halimede.kernels.linear import PackedWeights
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.formats import Format, dtype_name
from halimede.protocol.errors import LoadError

LIMIT_VARIABLE, DEFAULT_LIMIT_GIB = "HALIMEDE_WEIGHT_CACHE_GIB", 32
SMALLEST_BYTES = 16 << 20  # a model below this packs in no time
_NAME, _PART = "[0-9a-f]{32}", ".halimede-part"
_MOST_INDEX_BYTES = 1 << 30
_PIECE = 4 << 20  # is read and summed while it is in the processor's cache


class WeightCache:
    """Nothing that goes wrong with it stops a start: the weights are then packed as if it were not there."""

    def __init__(self, source: str, memory: WeightMemory, threads: int, expected_bytes: int) -> None:
        """`source` names the checkpoint's files and every setting that shapes the weights."""
        digest = hashlib.sha256(source.encode(errors="surrogatepass") + code_digest("kernels", "models"))
        self._path, self._limit = cache_home() / "weights" / digest.hexdigest()[:32], _limit()
        self._memory, self._threads = memory, ThreadPoolExecutor(threads)
        self._index: list[Any] = []  # for each matrix, its label and its segments
        self._taken = 0
        self._reading: IO[bytes] | None = None
        self._writing: Any = None
        if self._limit:
            with suppress(OSError, ValueError):
                self._open(expected_bytes)

    def get(self, label: str, make: Callable[[], list[PackedWeights]]) -> list[PackedWeights]:
        """The next matrix's segments: from the file if it has this label, or else made and added to a new one."""
        if self._reading:
            try:
                stored, entries = self._index[self._taken]
                if stored != label:
                    raise ValueError("these settings need other matrices")
                self._taken += 1
                return [self._read(entry, self._reading) for entry in entries]
            except (OSError, ValueError, LookupError) as error:
                self._discard(error)
        made = make()
        if self._writing:
            try:
                self._index.append((label, [self._write(weights) for weights in made]))
            except OSError as error:
                logger.warning("The packed weights are not kept for the next start: {}", error)
                self.close()
        return made

    def commit(self) -> None:
        """Call it once the whole model has been packed."""
        if self._writing and self._writing.tell() >= SMALLEST_BYTES:
            try:
                index = json.dumps(self._index).encode()
                self._writing.write(index + hashlib.sha256(index).digest() + len(index).to_bytes(8, "little"))
                self._writing.flush()
                self._make_room(self._writing.tell())
                os.replace(self._writing.name, self._path)
            except OSError as error:
                logger.warning("The packed weights are not kept for the next start: {}", error)
        self.close()

    def close(self) -> None:
        for file in (self._reading, self._writing):
            if file:
                with suppress(OSError):
                    file.close()
        self._reading = self._writing = None
        self._threads.shutdown()

    def _open(self, expected_bytes: int) -> None:
        if self._path.exists():
            self._reading = file = self._path.open("rb")
            try:
                index = _read_index(file)
            except (OSError, ValueError) as error:
                self._discard(error)
            else:
                self._index = json.loads(index)
                os.utime(self._path)
                return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if problem := self._lack_of_room(expected_bytes, expected_bytes):
            return logger.info("The packed weights are not kept for the next start: {}", problem)
        self._writing = tempfile.NamedTemporaryFile(dir=self._path.parent, prefix=f"{self._path.name}.", suffix=_PART)  # noqa: SIM115

    def _discard(self, error: Exception) -> None:
        logger.warning("The packed weights in {} cannot be used, and are made again: {}", self._path, error)
        if self._reading:
            self._reading.close()
        self._reading = None
        with suppress(OSError):
            self._path.unlink()

    def _read(self, entry: dict[str, Any], file: IO[bytes]) -> PackedWeights:
        def read(piece: np.ndarray, at: int) -> int:
            if os.preadv(file.fileno(), [piece.data], at) != len(piece):
                raise ValueError("it is cut short")
            return _checksum(piece)

        tensors = {}
        for name, (kind, shape, start, sums) in entry["tensors"].items():
            dtype = getattr(torch, kind)
            tensors[name] = self._memory.take(shape, dtype) if name == "panels" else torch.empty(shape, dtype=dtype)
            pieces = _pieces(tensors[name])
            if list(self._threads.map(read, pieces, range(start, start + len(pieces) * _PIECE, _PIECE))) != sums:
                raise ValueError("a tensor does not match its checksum")
        fields: dict[str, Any] = {"tensors": tensors, "format": entry["format"] and Format(*entry["format"])}
        return PackedWeights(**entry | fields)

    def _write(self, weights: PackedWeights) -> dict[str, Any]:
        places = {}
        for name, tensor in weights.tensors.items():
            start, pieces = self._writing.tell(), _pieces(tensor.contiguous())
            if problem := self._lack_of_room(start + tensor.nbytes, tensor.nbytes):
                raise OSError(problem)
            self._writing.writelines(pieces)
            places[name] = dtype_name(tensor.dtype), tensor.shape, start, list(map(_checksum, pieces))
        return vars(weights) | {"tensors": places}

    def _lack_of_room(self, total: int, more: int) -> str | None:
        if total > self._limit:
            return f"they are larger than {LIMIT_VARIABLE}"
        if shutil.disk_usage(self._path.parent).free < more + (2 << 30):
            return "under 2 GiB of disk would be left"
        return None

    def _make_room(self, needed: int) -> None:
        """The least recently used files go. So do parts that a killed start left, once they are an hour old."""
        files = []
        for file in self._path.parent.iterdir():
            with suppress(FileNotFoundError):  # another rank has just finished its part
                files.append((file.lstat(), file))
        for status, file in sorted(files, key=lambda each: -each[0].st_mtime):
            if not stat.S_ISREG(status.st_mode):
                continue
            if re.fullmatch(rf"{_NAME}\.\w+{re.escape(_PART)}", file.name):
                if status.st_mtime < time.time() - 3600:
                    file.unlink(missing_ok=True)
            elif _is_ours(file):
                needed += status.st_size
                if needed > self._limit:
                    file.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    """The folder may hold a user's files too, and those may be named by a digest."""
    if re.fullmatch(_NAME, path.name):
        with suppress(OSError, ValueError), path.open("rb") as file:
            return bool(_read_index(file))
    return False


def _read_index(file: IO[bytes]) -> bytes:
    """Raises OSError and ValueError."""
    end = file.seek(-40, os.SEEK_END)
    seal, length = file.read(32), int.from_bytes(file.read(8), "little")
    file.seek(max(end - length, 0))
    index = file.read(length) if length <= min(end, _MOST_INDEX_BYTES) else b""
    if hashlib.sha256(index).digest() != seal:
        raise ValueError("its index does not match its checksum")
    return index


def _limit() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GIB
    try:
        return max(int(float(given) * 2**30), 0)
    except (ValueError, OverflowError):
        raise LoadError(f"{LIMIT_VARIABLE}: must be a number (got {given!r:.80})") from None


def _pieces(tensor: torch.Tensor) -> list[np.ndarray]:
    data = tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
    return [data[start : start + _PIECE] for start in range(0, len(data), _PIECE)]


def _checksum(piece: np.ndarray) -> int:
    """A plain sum finds zeroed, lost and flipped bytes at the speed of memory."""
    whole = len(piece) // 8 * 8
    return int(piece[:whole].view(np.uint64).sum()) + int(piece[whole:].sum())
