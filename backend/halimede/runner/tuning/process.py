"""Starts a worker, gives it attempts, and starts another once it has died."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence

import msgspec

from halimede.runner.tuning.attempts import Attempt, AttemptResult
from halimede.runner.tuning.outcomes import Outcome


class TuningProcess:
    def __init__(self, command: Sequence[str], patience: float) -> None:
        """An attempt that takes longer than `patience` seconds has hung."""
        self._command, self._patience = command, patience
        self._process: subprocess.Popen[bytes] | None = None

    def attempt(self, attempt: Attempt, deadline: float) -> AttemptResult:
        """Raises ChildProcessError if no worker can start. The deadline is a time.monotonic()."""
        if self._process is None and not self._start(deadline):
            return AttemptResult(None)
        assert self._process and self._process.stdin
        limit = time.monotonic() + self._patience
        with contextlib.suppress(BrokenPipeError):  # its death shows in the answer
            self._process.stdin.write(msgspec.json.encode(attempt) + b"\n")
        if line := self._read(min(limit, deadline)):
            result = msgspec.json.decode(line, type=AttemptResult)
            if result.spoilt:
                self.close()
            return result
        status = self.close()
        if line is not None:
            return AttemptResult(Outcome(fault=f"it ended its process with status {status}"))
        return AttemptResult(Outcome(fault=f"it hung for {self._patience:g} s" if limit <= deadline else ""))

    def close(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()
        return process.returncode

    def _start(self, deadline: float) -> bool:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, bufsize=0, stdin=pipe, stdout=pipe, env=environment)
        if line := self._read(deadline):
            return True
        status = self.close()
        if line is not None:
            raise ChildProcessError(f"its process ended with status {status} as it started")
        return False

    def _read(self, deadline: float) -> bytes | None:
        """None once time is up, and empty if the worker has ended."""
        assert self._process and self._process.stdout
        watch = select.poll()
        watch.register(self._process.stdout)
        return self._process.stdout.readline() if watch.poll(max(deadline - time.monotonic(), 0) * 1000) else None
