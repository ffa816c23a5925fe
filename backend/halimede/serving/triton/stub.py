"""Mends what NVIDIA's Python stub, the process that a model.py runs in, gets wrong."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def unlink_shared_memory() -> None:
    """The server and the stub have both opened their region by now. Without a name, it cannot outlive a kill."""
    with suppress(OSError, IndexError):
        name = os.fsdecode(Path("/proc/self/cmdline").read_bytes().split(b"\0")[2])  # the stub's second argument
        if f"/dev/shm/{name}\n" in Path("/proc/self/maps").read_text():
            Path("/dev/shm", name).unlink()


def follow_python_path() -> None:
    """The stub of Python 3.11 and later ignores PYTHONPATH, and vendors' toolkits put their packages there."""
    folders = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sys.path += [folder for folder in folders if folder not in sys.path]
