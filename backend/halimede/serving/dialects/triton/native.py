"""Halimede's own form: the schema itself, as JSON in one tensor."""

from collections.abc import Iterator

from halimede.protocol import schema
from halimede.serving.dialects.base import Dialect
from halimede.serving.triton.tensors import Tensors, scalar, strings


class NativeDialect(Dialect[schema.AnyRequest, Iterator[Tensors]]):
    def __init__(self, inputs: Tensors, timeout: float | None, in_parts: bool) -> None:
        self.names, self._in_parts = {}, in_parts
        self.request = schema.decode_request(scalar(inputs, schema.INPUT_NAME))
        if isinstance(self.request, schema.GenerateRequest) and self.request.timeout is None:
            self.request.timeout = timeout

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        data = schema.encode_response(response)
        size = schema.PART_BYTES if self._in_parts else len(data)
        for start in range(0, len(data), size):
            yield {schema.OUTPUT_NAME: strings([schema.MORE * (start + size < len(data)) + data[start : start + size]])}
