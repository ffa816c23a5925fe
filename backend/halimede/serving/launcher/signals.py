"""The signals that end a server. The first lets the open requests finish, and a second does not."""

import math
import signal
import time

_ECHO_SECONDS = 1.0  # shells and service managers may deliver one stop as several signals


class StopSignals:
    """Make it on the main thread."""

    def __init__(self, timeout: float | None) -> None:
        """`timeout` is the time that open requests get, or None for as long as they take."""
        self._timeout = math.inf if timeout is None else timeout
        self._first_at: float | None = None
        self._repeated = False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)

    @property
    def received(self) -> bool:
        return self._first_at is not None

    @property
    def overdue(self) -> bool:
        """Whether the requests that are still open must fail now."""
        return self._repeated or (self._first_at is not None and time.monotonic() >= self._first_at + self._timeout)

    def _on_signal(self, number: int, _: object) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        elif time.monotonic() > self._first_at + _ECHO_SECONDS:
            self._repeated = True
