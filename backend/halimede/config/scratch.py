"""A private temporary folder. One that a killed process left is removed when the next is made."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "halimede-"
_LOCK = "halimede-launcher.lock"  # held for as long as its owner lives; no folder of a user's has this name in it


@contextmanager
def scratch_folder() -> Iterator[Path]:
    for lock in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), lock.open("rb") as file:
            if lock.parent.lstat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, Path(name, "new").open("wb") as file:
        with suppress(OSError):  # a file system without locks: the folder is then never taken for a dead one's
            fcntl.flock(file, fcntl.LOCK_EX)
            Path(name, "new").rename(Path(name, _LOCK))
        yield Path(name)
