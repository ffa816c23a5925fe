"""Runs each stage in a process of its own, so that a crash, a hang or a spoilt device context ends only that one."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

Verdict = tuple[bool | None, str]  # None: it is not judged on this machine
Check = tuple[str, Callable[[], Verdict]]

_RESULT = "result: "


class CheckLog:
    """Prints each result, and adds it to a file of JSON lines, as it comes."""

    def __init__(self, path: Path, title: str) -> None:
        self._path, self._began, self._failures, self._lock = path, time.monotonic(), 0, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            print(json.dumps({"machine": title}), file=file)
        print(title, flush=True)

    def add(self, label: str, passed: bool | None, detail: str) -> None:
        with self._lock, self._path.open("a") as file:
            self._failures += passed is False
            print({True: "ok  ", False: "FAIL", None: "skip"}[passed], f"{label}: {detail}", flush=True)
            print(json.dumps({"check": label, "passed": passed, "detail": detail}), file=file)

    def end(self) -> int:
        """The exit status."""
        print(
            f"{f'{self._failures} failed' if self._failures else 'Passed'}, in {time.monotonic() - self._began:.0f} s"
        )
        return int(self._failures > 0)


def run_stage(name: str, command: Sequence[str], deadline: float, report: CheckLog) -> None:
    """The command calls `run_checks`. It is killed at the deadline, which is a time.monotonic()."""
    if deadline <= time.monotonic():
        return report.add(name, False, "no time was left for it; run it with --only")
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        with _at(deadline, process.kill):
            for line in process.stdout or ():
                if line.startswith(_RESULT.encode()):  # a plug-in may print a banner
                    report.add(*json.loads(line.removeprefix(_RESULT.encode())))
            status = process.wait()
        if status:
            log.seek(0)
            fate = "ran out of time" if deadline <= time.monotonic() else f"ended with status {status}"
            report.add(name, False, f"its process {fate}; its log ends: {log.read()[-1000:].decode(errors='replace')}")


def run_tests(arguments: Sequence[str], deadline: float, report: CheckLog) -> None:
    """pytest prints its own report. At the deadline it is interrupted, so that it still names what failed."""
    command = [sys.executable, "-m", "pytest", *arguments]
    with subprocess.Popen(command) as process, _at(deadline, partial(process.send_signal, signal.SIGINT)):
        status = process.wait()
    fate = "ran out of time" if deadline <= time.monotonic() else f"ended with status {status}"
    report.add("tests", status == 0, f"pytest {fate}")


def run_checks(checks: Sequence[Check]) -> None:
    with os.fdopen(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)  # libraries print their own notes
        for label, check in checks:
            try:
                passed, detail = check()
            except Exception as error:  # the other checks still tell something
                passed, detail = False, f"{type(error).__name__}: {error}"
            print(f"\n{_RESULT}{json.dumps([label, passed, detail])}", file=results)


@contextmanager
def _at(deadline: float, action: Callable[[], None]) -> Iterator[None]:
    timer = threading.Timer(deadline - time.monotonic(), action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
