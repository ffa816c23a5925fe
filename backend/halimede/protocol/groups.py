"""Many calls' responses in one Triton response, which costs far more than any of them.

A client asks for this by giving its streaming calls the same random GROUP_PARAMETER. A server that does not know the
parameter ignores it. Otherwise each message of such a call has a number, counted from 0, and goes one of two ways:

    #<number> <data>                       on the call's own stream. With no data, it only gives the number of an error
    *[[<call_id>, <number>, <response>]]   on the stream of any call in the group
"""

from typing import Any

from pydantic_core import from_json, to_json

from halimede.protocol.schema import Response

GROUP_PARAMETER = "halimede_group"
NUMBERED, SHARED = b"#", b"*"

Entry = tuple[str, int, Response]


def numbered(number: int, data: bytes = b"") -> bytes:
    return b"%b%d %b" % (NUMBERED, number, data)


def read_numbered(message: bytes) -> tuple[int, bytes]:
    number, _, data = message[1:].partition(b" ")
    return int(number), data


def shared(entries: list[Entry]) -> bytes:
    return SHARED + to_json(entries)


def read_shared(message: bytes) -> list[Any]:
    return from_json(message[1:])
