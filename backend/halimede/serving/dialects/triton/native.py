"""Halimede's own form: the schema itself, as JSON in one tensor."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from halimede.protocol import groups, schema, wire
from halimede.protocol.caller import ID_PARAMETER, MAX_ID_CHARACTERS
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.base import Dialect
from halimede.serving.triton.tensors import Tensors, scalar, strings


class NativeDialect(Dialect[schema.AnyRequest, Iterator[Tensors]]):
    def __init__(self, inputs: Tensors, timeout: float | None, parameters: dict[str, Any]) -> None:
        self.names, self._in_parts = {}, schema.PARTS_PARAMETER in parameters
        self.request = wire.decode_request(scalar(inputs, schema.INPUT_NAME))
        self.request_id = str(parameters[ID_PARAMETER])[:MAX_ID_CHARACTERS] if ID_PARAMETER in parameters else None
        self.group: str | None = None  # see protocol/groups.py
        self.shared = False  # whether any response has gone on the group's way
        self._call_id, self._numbers = "", itertools.count()
        if isinstance(self.request, schema.QueuedRequest):
            self.request.timeout = timeout if self.request.timeout is None else self.request.timeout
            if (group := parameters.get(groups.GROUP_PARAMETER)) is not None:
                if not (isinstance(group, str) and 16 <= len(group) <= 128 and self.request.call_id):
                    raise InvalidRequest(
                        groups.GROUP_PARAMETER, "must be 16 to 128 random characters, beside a call_id"
                    )
                self.group, self._call_id = group, self.request.call_id

    def answer_once(self) -> None:
        """For a model that is not decoupled, which must give exactly one response."""
        self._in_parts, self.group = False, None
        if isinstance(self.request, schema.QueuedRequest) and self.request.progress_seconds:
            self.request.progress_seconds = math.inf

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        data = wire.encode_response(response)
        size = schema.PART_BYTES if self._in_parts else len(data)
        for start in range(0, len(data), size):
            part = schema.MORE * (start + size < len(data)) + data[start : start + size]
            yield as_tensors(groups.numbered(next(self._numbers), part) if self.group else part)

    def entry(self, response: schema.Response) -> groups.Entry:
        """In place of `write`, for a response that will share a message with others of its group."""
        self.shared = True
        return self._call_id, next(self._numbers), response

    def before_error(self) -> Tensors:
        """An error has no room for a number, so this goes ahead of it if it could overtake a shared response."""
        return as_tensors(groups.numbered(next(self._numbers)))


def as_tensors(message: bytes) -> Tensors:
    return {schema.OUTPUT_NAME: strings([message])}
