"""Starts and ends the processes of one replica's ranks on this machine."""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.config.layout import Layout
from halimede.config.numa import numa_nodes, place_ranks


@dataclass
class Brief:
    """What a rank reads from its standard input."""

    config: dict[str, Any]
    replica: int
    rank: int
    link: int  # these two are file descriptors
    memory: int
    promised: int
    cores: list[int]  # that it keeps to if it runs on the CPU; none for any
    update: dict[str, Any] | None  # a WeightUpdate


class RankProcesses:
    """Each is given one end of its link. They are killed when the thread that started them ends."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, layout: Layout) -> None:
        self._config, self._checkpoint, self._layout = config, checkpoint, layout
        self.by_rank: dict[int, subprocess.Popen[bytes]] = {}
        places = place_ranks(numa_nodes(), len(layout.devices), cpu_count(), config.threads)
        self._places = dict(zip(layout.devices, places, strict=True))

    def start(self, replica: int, connections: dict[int, socket.socket], promised: int = 0) -> None:
        path, memory = os.pathsep.join(map(os.path.abspath, sys.path)), _shared_memory()
        folder = self._checkpoint.adapter or self._checkpoint.path  # that of a GGUF file has its mmproj already
        found = {"model": str(folder.resolve()), "mmproj": None}
        try:
            for rank, connection in connections.items():
                cores, threads = self._places[replica, rank]
                config = self._config.model_dump() | found | {"threads": threads}
                environment = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": str(threads)}
                command = [sys.executable, "-m", "halimede.workers.rank", f"replica={replica}", f"rank={rank}"]
                self.by_rank[rank] = process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, pass_fds=(connection.fileno(), memory)
                )
                update = msgspec.to_builtins(self._checkpoint.update)
                brief = Brief(config, replica, rank, connection.fileno(), memory, promised, sorted(cores or ()), update)
                assert process.stdin
                with contextlib.suppress(BrokenPipeError), process.stdin:  # its death shows on its link
                    process.stdin.write(json.dumps(asdict(brief)).encode())
        finally:
            os.close(memory)

    def fate(self, rank: int, seconds: float = 0) -> str | None:
        """How a rank ended, if it is one of these and ends within that time."""
        with contextlib.suppress(KeyError, subprocess.TimeoutExpired):
            code = self.by_rank[rank].wait(seconds)
            return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        return None

    def kill(self) -> None:
        """A rank has nothing to save, and SIGKILL also ends one that is suspended."""
        for process in list(self.by_rank.values()):
            process.kill()

    def close(self) -> None:
        self.kill()
        for process in self.by_rank.values():
            process.wait()


def _shared_memory() -> int:
    """An empty file in memory. conda's Pythons are built for an old libc, so they lack `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"halimede", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor
