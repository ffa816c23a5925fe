"""Where Halimede keeps what it can make again, and how it knows that a file has not changed."""

import os
from pathlib import Path


def cache_home() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("HALIMEDE_CACHE") or f"{home}/halimede")


def fingerprint(file: Path) -> str:
    """It changes with every write. Unlike the time of modification, that of the inode's change cannot be set back."""
    status = file.stat()
    return f"{file.resolve()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
