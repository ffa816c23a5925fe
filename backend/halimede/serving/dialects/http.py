"""A dialect of the gateway."""

from collections.abc import Sequence
from typing import Any, ClassVar

from halimede.serving.dialects.base import Dialect, Request

Json = dict[str, Any]


class HttpDialect(Dialect[Request, bytes]):
    """`write` gives a JSON body, or server-sent events if the request streams."""

    paths: ClassVar[Sequence[str]]  # each takes POST
    streams = False

    def __init__(self, body: Json, model: str) -> None:
        """`model` is the served name. The body's own has been checked against it."""
        self.model = model

    def last_events(self, error: bytes) -> bytes:
        """The end of a stream that failed, given the error's JSON."""
        return b"data: %b\n\n" % error
