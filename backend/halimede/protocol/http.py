"""An HTTP request with one deadline for all of it. httpx's own time-outs start again with every byte that drips in."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import httpx


@contextmanager
def request_within(seconds: float, method: str, url: httpx.URL | str, **options: Any) -> Iterator[httpx.Response]:
    """A streamed response, on a connection of its own. It follows no redirect and uses no proxy.

    Raises TimeoutError once the time is up, and else httpx.HTTPError.
    """
    deadline, sockets = time.monotonic() + seconds, []

    def note(event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            sockets.append(info["return_value"].get_extra_info("socket").dup())  # TLS takes the original over
            if time.monotonic() >= deadline:
                cut()

    def cut() -> None:
        for connection in sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    try:
        if seconds > 0:
            timer.start()
            with (
                httpx.Client(verify=_certificates(), trust_env=False, timeout=seconds) as client,
                client.stream(method, url, extensions={"trace": note}, **options) as response,
            ):
                yield response
    finally:
        timer.cancel()
        for connection in sockets:
            connection.close()
        if time.monotonic() >= deadline:  # whatever came of a cut connection is incomplete
            raise TimeoutError


def is_healthy(host: str, port: int, seconds: float) -> bool:
    url = httpx.URL(scheme="http", host=host, port=port, path="/health")
    with suppress(OSError, httpx.HTTPError), request_within(seconds, "GET", url) as response:
        return response.status_code == 200
    return False


@cache
def _certificates() -> ssl.SSLContext:
    """The system's own. Loading them takes tens of milliseconds."""
    return ssl.create_default_context()
