"""What follows a request from the gateway into Triton, beside its content."""

from typing import NamedTuple

ID_PARAMETER = "halimede_request_id"  # with this parameter on Triton's request, the backend logs how it ended
MAX_ID_CHARACTERS = 256


class Caller(NamedTuple):
    request_id: str = ""
    logged: bool = False  # by the backend
    trace: tuple[tuple[str, str], ...] = ()  # W3C's traceparent and tracestate


NOBODY = Caller()
