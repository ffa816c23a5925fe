"""The backend's reports to `halimede serve`: lines of JSON on a Unix socket.

Triton 2.51 does not notice a dead or stuck stub, so the launcher listens to the stub itself. The end of the
connection, or silence on it, means that the server must be restarted.
"""

import json
import os
import shutil
import signal
import socket
from contextlib import suppress
from typing import TypedDict

SOCKET_VARIABLE = "HALIMEDE_LAUNCHER_SOCKET"
REPORT_SECONDS = 1.0
DRAIN, ABORT = b".", b"!"  # all that the launcher ever sends: refuse new requests, and then fail the open ones


class Report(TypedDict, total=False):
    open: int  # requests in progress; the first such report says that the model has loaded
    draining: bool  # beside `open`: it had stopped taking requests before it counted them
    refused: str  # why the load failed, in a way that another try would not change
    broken: str  # why this process cannot serve any more


class LauncherLink:
    """Does nothing under a bare tritonserver."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        if path := os.environ.get(SOCKET_VARIABLE):
            self._folder = os.path.dirname(path)
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(path)

    def orders(self) -> bytes:
        """What the launcher has sent so far."""
        with suppress(OSError):
            return self._socket.recv(2, socket.MSG_DONTWAIT | socket.MSG_PEEK) if self._socket else b""
        return b""

    def report(self, report: Report) -> None:
        if self._socket is None:
            return
        try:
            self._socket.sendall(json.dumps(report).encode() + b"\n", socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass  # the launcher is suspended, and has plenty to read
        except OSError:  # the launcher was killed; it gave this server a folder and a process group of its own
            shutil.rmtree(self._folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)
