"""The machine under a benchmark: what it is, what else it is doing, and how much memory its processes hold."""

import os
import platform
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from halimede.config.host import cpu_count


def describe_machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            processor = match[1]
    return {"processor": processor, "cores": cpu_count(), "memory_gib": round(psutil.virtual_memory().total / 2**30)}


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def foreign_cpu_seconds() -> float:
    """A clock that runs while other programs than this one and its children use our cores."""
    own = 0.0
    for process in family(os.getpid()):
        with suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])  # its own time, and that of its children that have ended
    cores = dict(enumerate(psutil.cpu_times(percpu=True)))
    ours = os.sched_getaffinity(0) & cores.keys() if hasattr(os, "sched_getaffinity") else cores
    return sum(cores[core].user + cores[core].nice + cores[core].system for core in ours) - own


def listener(port: int) -> int | None:
    """The process that listens on a local port, if this user may see it."""
    with suppress(psutil.AccessDenied):
        for link in psutil.net_connections("tcp"):
            if link.status == psutil.CONN_LISTEN and link.laddr and link.laddr.port == port:
                return link.pid
    return None


class PeakMemory:
    """Samples the processes' total resident memory five times a second, for as long as it is open."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self.bytes = 0
        self._processes = processes
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        stopped = False
        while not stopped:
            stopped = self._stop.wait(0.2)
            total = 0
            for process in self._processes:
                with suppress(psutil.Error):
                    total += process.memory_info().rss
            self.bytes = max(self.bytes, total)
