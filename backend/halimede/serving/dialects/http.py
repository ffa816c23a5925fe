"""A dialect of the gateway."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from halimede.protocol.errors import RequestError
from halimede.protocol.schema import Response
from halimede.serving.dialects.base import Dialect, Request
from halimede.serving.dialects.store import History

Json = dict[str, Any]


class HttpDialect(Dialect[Request, bytes]):
    """`write` gives a JSON body, or server-sent events if the request streams."""

    paths: ClassVar[Sequence[str]]  # each takes POST
    key_header: ClassVar[str | None] = None  # takes the API key, as Authorization does
    changes_models: ClassVar[bool] = False  # the list of them is read again before it is answered
    streams = False

    def __init__(self, body: Json, model: str) -> None:
        """`model` is the served name. The body's own has been checked against it."""
        self.model = model

    @classmethod
    def open(cls, body: Json, model: str, history: History) -> "HttpDialect[Any]":
        """For a dialect that reads or stores earlier responses."""
        return cls(body, model)

    @staticmethod
    def refers_back(body: Json) -> bool:
        """Whether the request may be far larger than its body."""
        return False

    def streams_refusal(self, error: RequestError, headers: Mapping[str, str]) -> bool:
        """Whether this client must be told in a stream's events, and not by a status."""
        return False

    def keep_alive(self) -> bytes:
        """For a stream that has been silent for a while, perhaps since its start."""
        return b": keep-alive\n\n"

    @staticmethod
    def error(status: int, message: str, code: str | None, param: str | None) -> Json:
        """The body of a refusal. This one is OpenAI's."""
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def last_events(self, error: Json) -> bytes:
        """The end of a stream that failed."""
        return b"data: %b\n\n" % to_json(error)


def handover(response: Response) -> Json:
    """The field that a prefiller adds to its reply, which the router gives to the decoder."""
    return {"kv_transfer_params": response["kv_transfer_params"]} if "kv_transfer_params" in response else {}


def event(kind: str, **fields: Any) -> bytes:
    """A named server-sent event."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))
