"""Where Halimede keeps what it can make again, and how it knows that a file has not changed."""

import hashlib
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from halimede.config.progress import Progress
from halimede.config.text import reading

_WORTH_KEEPING = 64 << 20  # a smaller file is read again in no time


def cache_home() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HALIMEDE_CACHE") or f"{home}/halimede")


def fingerprint(file: Path) -> str:
    """It changes with every write. Unlike the time of modification, that of the inode's change cannot be set back."""
    status = file.stat()
    return f"{file.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@cache
def code_digest(*packages: str) -> bytes:
    """Of our own source, since a checkout changes while its version does not."""
    files = sorted(file for name in packages for file in (Path(__file__).parents[1] / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


def content_digests(files: list[Path]) -> dict[Path, str]:
    """A SHA-256 of each whole file. They are kept, so a file that has not changed is read only once."""
    progress = Progress("Reading the model's files for their digests", None, "MiB")

    def digest(file: Path) -> str:
        with reading(file):
            return _content_digest(file, progress.advance)

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(files, threads.map(digest, files), strict=True))


def _content_digest(file: Path, on_read: Callable[[int], None]) -> str:
    stored = file.resolve()
    in_hub_cache = stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name)
    if in_hub_cache and stored.stat().st_mtime <= file.lstat().st_mtime:  # else it was written through its link
        return stored.name
    note = cache_home() / "digests" / hashlib.sha256(os.fsencode(fingerprint(file))).hexdigest()
    with suppress(OSError):
        if len(kept := note.read_bytes()) == 32:
            return kept.hex()
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while piece := stream.read(1 << 20):
            digest.update(piece)
            on_read(len(piece))
    if file.stat().st_size >= _WORTH_KEEPING:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest.digest())
    return digest.hexdigest()
