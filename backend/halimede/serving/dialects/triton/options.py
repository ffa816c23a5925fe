"""Options under vLLM's names, from `sampling_parameters` or Triton's request parameters."""

from collections.abc import Iterator
from typing import Any

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.base import Dialect
from halimede.serving.triton.tensors import Tensors

_REQUEST_OPTIONS = ("priority", "timeout", "cache_salt", "lora_name")


class OptionsDialect(Dialect[schema.GenerateRequest, Iterator[Tensors]]):
    """`write` gives the tensors of each of Triton's responses: at least one for a final response."""

    def read(self, options: dict[str, Any], **fields: Any) -> None:
        for name in ("guided_decoding", "structured_outputs"):
            if isinstance(options.get(name), str):  # Triton's parameters cannot hold an object, so it comes as JSON
                options[name] = validation.read_object(options[name], name)
        fields |= {name: value for name in _REQUEST_OPTIONS if (value := options.pop(name, None)) is not None}
        self.parse(schema.GenerateRequest, {**fields, "sampling": options})


def boolean(name: str, value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise InvalidRequest(name, f"must be true or false (got {value!r:.80})")
    return word in ("true", "1")
