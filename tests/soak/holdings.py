"""What processes hold. Threads and files are counted by name, so that one kind shrinking cannot hide another's leak."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil


def holdings(processes):
    held = Counter()
    for process in processes:
        with suppress(psutil.Error, OSError):
            folder = Path(f"/proc/{process.pid}")
            maps = (folder / "maps").read_text().splitlines()
            regions = {line.split()[4] for line in maps if "/dev/shm/" in line or "/memfd:" in line}
            held.update(processes=1, threads=process.num_threads(), files=process.num_fds(), regions=len(regions))
            held.update(memory_mb=process.memory_info().rss >> 20)
            names = [f"thread {task.read_text().strip()}" for task in folder.glob("task/*/comm")]
            names += [f"file {re.split('[:/]', str(link.readlink()))[0] or 'on disk'}" for link in folder.glob("fd/*")]
            held.update(f"{process.name()}: {name}" for name in names)
    return held


def grown(before, after):
    """Memory is left to the caller, since it never comes back exactly."""
    return {name: (before[name], after[name]) for name in after - before if name != "memory_mb"}
