"""What keeps a command from ignoring a flag, or from ending without its results."""

import argparse
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from halimede.protocol.errors import LoadError


def refuse(args: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """Raises LoadError if one of these flags was given."""
    for name in names:
        if getattr(args, name) is not None:
            raise LoadError(f"--{name.removesuffix('_argument').replace('_', '-')}: {reason}")


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """SIGTERM and a lost terminal act as Ctrl-C does, so that results are saved and servers stopped."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores one
    before = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
