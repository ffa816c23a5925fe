"""An HTTP connection that is closed when its client stalls. uvicorn's own waits for ever, except between requests."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

UPLOAD_SECONDS = 30.0  # that a request may fall behind UPLOAD_RATE, or send nothing
UPLOAD_RATE = 4096  # bytes a second
DOWNLOAD_SECONDS = 300.0  # for which a client may read nothing of a reply that is waiting
MAX_HEAD_BYTES = 1 << 20  # of a request's line and headers


class TimedConnection(HttpToolsProtocol):
    _due: float  # when more of the request must have come

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._upload: asyncio.TimerHandle | None = None
        self._download: asyncio.TimerHandle | None = None
        self._head_bytes: int | None = 0  # None once the body has begun
        self._expect_data()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._upload, self._download):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._upload is None:
            self._expect_data()
        self._due = min(self._due + len(data) / UPLOAD_RATE, self.loop.time() + UPLOAD_SECONDS)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(b"431 Request Header Fields Too Large", f"the headers are over {MAX_HEAD_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_begin(self) -> None:
        if self._upload is None:  # it came in one piece with the request before
            self._expect_data()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self._upload:
            self._upload.cancel()
        self._upload = None
        super().on_message_complete()
        if self.cycle.response_complete:  # it was refused before its body ended, and uvicorn's idle timer is off now
            self._expect_data()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_download(None)

    def resume_writing(self) -> None:
        if self._download:
            self._download.cancel()
        super().resume_writing()

    def _expect_data(self) -> None:
        self._due = self.loop.time() + UPLOAD_SECONDS
        self._upload = self.loop.call_at(self._due, self._check_upload)

    def _check_upload(self) -> None:
        answering: Any = self.cycle and not self.cycle.response_complete and not self.cycle.more_body
        if self.flow.read_paused or answering:  # it is the server that is behind
            self._expect_data()
        elif self.loop.time() < self._due:
            self._upload = self.loop.call_at(self._due, self._check_upload)
        else:
            self._refuse(b"408 Request Timeout", f"the request stalled for {UPLOAD_SECONDS:g} s")

    def _check_download(self, before: int | None) -> None:
        waiting = self.transport.get_write_buffer_size()
        if before is not None and waiting >= before:
            self.transport.abort()
        else:
            self._download = self.loop.call_later(DOWNLOAD_SECONDS, self._check_download, waiting)

    def _refuse(self, status: bytes, message: str) -> None:
        """A request that has had its answer, or that has not begun, gets none."""
        in_body = self._head_bytes is None
        if not self.transport.is_closing() and (not self.cycle.response_started if in_body else self._head_bytes):
            head = b"HTTP/1.1 %b\r\ncontent-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            self.transport.write(head % (status, len(message)) + message.encode())
        self.transport.close()
