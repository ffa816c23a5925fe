"""A tier in a folder, which outlives the server. Any number of ranks, replicas and servers of one user can share it.

A file is a page: a mark, the digest that is also its name, a CRC-32 of the bytes, and the bytes. It gets that name only
when it is whole. Nothing is synced, since the checksum finds what a power cut left.
"""

import hashlib
import os
import re
import secrets
import shutil
import stat
import time
import zlib
from contextlib import suppress
from pathlib import Path

from loguru import logger

from halimede.protocol.errors import LoadError
from halimede.runner.offload.tier import Parts, Tier

MARK = b"halimede kv 1\n"
_PAGE, _PART = re.compile(r"[0-9a-f]{64}\.kv"), re.compile(r"[0-9a-f]{32}\.halimede-part")
_PART_SECONDS = 600  # after which a part is taken for that of a killed server
_KEPT_FREE = 1 << 30  # of the disk
_SLACK = 20  # the folder is measured again whenever this writer has added the limit over this


def private_folder(path: str) -> Path:
    """The folder that is ours, within the one that was given. Raises LoadError."""
    folder = Path(path).expanduser() / f"halimede-kv-{os.getuid()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise LoadError(f"kv_offloading_path: {folder} is a link, or another user's")
        folder.chmod(0o700)
    except OSError as error:
        raise LoadError(f"kv_offloading_path: {folder} cannot be used: {error.strerror}") from None
    return folder


class DiskTier(Tier):
    def __init__(self, path: str, limit: int, identity: bytes) -> None:
        """`limit` is for the whole folder. `identity` is of all that the pages depend on, beside their keys."""
        self._given, self._folder, self._limit, self._identity = path, private_folder(path), limit, identity
        self._room = 0  # bytes that may be written before the folder is measured again
        self._failing = False

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._file(key))

    def read(self, key: bytes, parts: Parts) -> bool:
        file = self._file(key)
        try:
            with file.open("rb") as stream:
                header = stream.read(len(_header(file, ())))
                whole = all(stream.readinto(part.data) == len(part) for part in parts) and not stream.read(1)
            if whole and header == _header(file, parts):
                return True
            logger.warning("{} is damaged, so its tokens are computed again", file)
            file.unlink()
        except OSError:
            pass
        return False

    def touch(self, key: bytes) -> bool:
        try:
            _stamp(self._file(key))
        except OSError:
            return False
        return True

    def write(self, key: bytes, parts: Parts) -> None:
        file, part = self._file(key), self._folder / f"{secrets.token_hex(16)}.halimede-part"
        header = _header(file, parts)
        if (size := len(header) + sum(map(len, parts))) > self._limit:
            return
        try:
            if size > self._room:
                self._make_room(max(size, self._limit // _SLACK))
            if shutil.disk_usage(self._folder).free < size + _KEPT_FREE:
                raise OSError(0, "under 1 GiB of the disk would be left")
            with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                stream.writelines([header, *(each.data for each in parts)])
            _stamp(part)
            part.replace(file)
            self._room, self._failing = self._room - size, False
        except (OSError, LoadError) as error:
            if not self._failing:
                logger.warning("KV blocks cannot be kept in {}: {}", self._folder, getattr(error, "strerror", error))
            self._failing = True
            with suppress(OSError, LoadError):
                part.unlink(missing_ok=True)
                private_folder(self._given)  # it may have been deleted

    def clear(self) -> None:
        """Only the pages of these weights and settings."""
        for file in self._folder.glob(f"{self._identity[:8].hex()}*.kv"):
            if _is_page(file):
                with suppress(OSError):
                    file.unlink()

    def _file(self, key: bytes) -> Path:
        return self._folder / f"{self._identity[:8].hex()}{hashlib.sha256(self._identity + key).hexdigest()[:48]}.kv"

    def _make_room(self, needed: int) -> None:
        """The least recently used pages go."""
        pages = []
        for entry in os.scandir(self._folder):
            with suppress(FileNotFoundError):  # another server was first
                status = entry.stat(follow_symlinks=False)
                if _PAGE.fullmatch(entry.name) and stat.S_ISREG(status.st_mode):
                    pages.append((status.st_mtime_ns, status.st_size, entry.name))
                elif _PART.fullmatch(entry.name) and status.st_mtime < time.time() - _PART_SECONDS:
                    os.unlink(entry)
        excess = sum(size for _, size, _ in pages) + needed - self._limit
        for _, size, name in sorted(pages):
            if excess <= 0:
                break
            if _is_page(self._folder / name):
                (self._folder / name).unlink(missing_ok=True)
            excess -= size
        self._room = needed


def _header(file: Path, parts: Parts) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return MARK + bytes.fromhex(file.stem) + checksum.to_bytes(4, "little")


def _is_page(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(len(MARK)) == MARK
    return False


def _stamp(file: Path) -> None:
    """The system's own time of a write is too coarse to order a prompt's pages."""
    os.utime(file, ns=(now := time.time_ns(), now))
