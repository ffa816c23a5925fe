"""A stream of typed messages over a socket, each as its length and then msgpack. Only plain data and numbers cross."""

import contextlib
import json
import math
import select
import socket
import threading
from typing import Any

import numpy as np
from msgspec import DecodeError, msgpack

from halimede.protocol.params import TEXT_FIELDS, SamplingParams
from halimede.workers.messages import Message

_LENGTH = 4  # bytes
_ARRAY = 1  # msgpack extension code


class Connection:
    def __init__(self, connection: socket.socket, expected: object, max_bytes: int = 2**31 - 1) -> None:
        """`expected` is the union of the messages that may arrive."""
        self.socket, self._max_bytes, self._unread = connection, max_bytes, bytearray()
        self._sending = threading.Lock()
        self._decoder = msgpack.Decoder(expected, ext_hook=_decode_array, dec_hook=_decode_other)

    def send(self, message: Message) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(data)

    def receive(self) -> Any:
        """Waits for the next message, and reads no further. Raises OSError if the link is lost or carries another."""
        while (missing := self._missing()) > 0:
            self._read(min(missing, 1 << 20))
        return self._take()

    def receive_ready(self) -> list[Any]:
        """The messages, if any, that one read completes."""
        self._read(1 << 16)
        messages = []
        while self._missing() <= 0:
            messages.append(self._take())
        return messages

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

    def _read(self, most: int) -> None:
        if not (data := self.socket.recv(most)):
            raise ConnectionError("the link was closed")
        self._unread += data

    def _missing(self) -> int:
        """The bytes that the first message still lacks, as far as is known."""
        if len(self._unread) < _LENGTH:
            return _LENGTH - len(self._unread)
        if (length := int.from_bytes(self._unread[:_LENGTH], "little")) > self._max_bytes:
            raise ConnectionError("the link carried a message that is too long")
        return _LENGTH + length - len(self._unread)

    def _take(self) -> Any:
        end = len(self._unread) + self._missing()
        data = self._unread[_LENGTH:end]
        del self._unread[:end]
        try:
            return self._decoder.decode(data)
        except (DecodeError, ValueError, TypeError) as error:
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


def pack(message: Message) -> bytes:
    data = _encoder.encode(message)
    return len(data).to_bytes(_LENGTH, "little") + data


def _encode_other(value: object) -> object:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack.Ext(_ARRAY, msgpack.encode((value.dtype.str, value.shape, value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, SamplingParams):  # as JSON, whose integers have no limit
        return value.model_dump_json(exclude_defaults=True, exclude={*TEXT_FIELDS})
    raise TypeError(f"a {type(value).__name__} cannot be sent to a rank")


def _decode_array(code: int, data: memoryview) -> np.ndarray:
    dtype, shape, content = _array_decoder.decode(data)
    if code != _ARRAY or np.dtype(dtype).kind not in "biuf":
        raise ValueError("not a numeric array")
    return np.frombuffer(content, dtype).reshape(shape)


def _decode_other(kind: type, value: Any) -> Any:
    return SamplingParams(**json.loads(value)) if kind is SamplingParams else value


_encoder = msgpack.Encoder(enc_hook=_encode_other)
_array_decoder = msgpack.Decoder(tuple[str, tuple[int, ...], bytearray])
