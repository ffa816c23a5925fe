"""Claims ports before the model loads, so that a clash shows at once and two launchers never pick the same one."""

import errno
import socket
import sys
from contextlib import ExitStack

from loguru import logger

from halimede.protocol.errors import LoadError


def claim(held: ExitStack, host: str, flag: str, given: int | None, default: int = 0) -> socket.socket:
    """A socket bound to the given port; if none is given, to the default, or to a free one when that is busy.

    It does not listen, so Triton can bind the same port, and it stays open, so that the port is kept over a restart.
    """
    port = default if given is None else given
    try:
        return _bind(held, host, port)
    except OSError as error:
        if given is not None or error.errno != errno.EADDRINUSE:
            raise LoadError(f"{flag}: cannot listen on {address(host, port)}: {error.strerror}") from None
    free = _bind(held, host, 0)
    logger.warning("Port {} is busy, so {} is {}", default, flag, free.getsockname()[1])
    return free


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reserve(held: ExitStack, host: str, port: int = 0) -> socket.socket:
    """A socket whose port the kernel picks for no one else while `held` is open.

    It does not listen, so a server that names the port and sets SO_REUSEADDR can bind it, however long it loads first.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = held.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    bound.bind((host, port))
    return bound


def _bind(held: ExitStack, host: str, port: int) -> socket.socket:
    with ExitStack() as opened:
        bound = reserve(opened, host, port)
        if sys.platform == "linux":  # until somebody listens, the kernel lets others bind too: a named lock does not
            lock = opened.enter_context(socket.socket(socket.AF_UNIX))
            lock.bind("\0halimede {} {}".format(*bound.getsockname()))
        held.push(opened.pop_all())
    return bound
