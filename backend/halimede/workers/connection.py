"""A stream of msgpack messages over a socket. Nothing that arrives can be more than plain data and numeric arrays."""

import contextlib
import itertools
import math
import select
import socket
import threading
from typing import Any

import msgpack
import numpy as np

_ARRAY = 1  # msgpack extension code


class Connection:
    def __init__(self, connection: socket.socket, max_bytes: int = 2**31 - 1) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        self._unpacker = msgpack.Unpacker(ext_hook=_unpack_array, max_buffer_size=max_bytes, read_size=4096)

    def send(self, *message: Any) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(data)

    def receive(self, read_size: int = 1 << 16) -> Any:
        """Wait for the next message. Raises OSError when the link is lost or carries something else."""
        while not (messages := self._parsed(1)):
            self._fill(read_size)
        return messages[0]

    def receive_ready(self) -> list[Any]:
        """The messages, if any, that one read completes."""
        self._fill(1 << 16)
        return self._parsed(None)

    def hung_up(self, seconds: float = 0) -> bool:
        """Wait that long for the other end to be gone, without reading."""
        watch = select.poll()
        watch.register(self.socket, select.POLLRDHUP)
        return bool(watch.poll(1000 * seconds))

    def cut(self) -> None:
        """End the link for both sides and for every thread that waits on it."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.cut()
        self.socket.close()

    def _fill(self, size: int) -> None:
        if not (data := self.socket.recv(size)):
            raise ConnectionError("the link was closed")
        try:
            self._unpacker.feed(data)
        except msgpack.BufferFull:
            raise ConnectionError("the link carried a message that is too long") from None

    def _parsed(self, most: int | None) -> list[Any]:
        try:
            return list(itertools.islice(self._unpacker, most))
        except (ValueError, TypeError) as error:
            raise ConnectionError(f"the link carried a malformed message ({type(error).__name__})") from None


def keep_alive(connection: socket.socket, timeout: float) -> socket.socket:
    """Make a TCP connection send at once, and fail once the other machine has been silent for about `timeout`."""
    probe = min(math.ceil(timeout / 3), 600)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, probe),
        (socket.TCP_KEEPINTVL, probe),
        (socket.TCP_KEEPCNT, 2),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def pack(message: Any) -> bytes:
    return msgpack.packb(message, default=_pack_array)


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise TypeError(f"a {type(value).__name__} cannot be sent to a rank")
    return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _unpack_array(code: int, data: bytes) -> np.ndarray:
    dtype, shape, content = msgpack.unpackb(data)
    if code != _ARRAY or np.dtype(dtype).kind not in "biuf":
        raise ValueError("not a numeric array")
    return np.frombuffer(content, dtype).reshape(shape).copy()
