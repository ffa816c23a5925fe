"""JSON of any size, written and read so that other threads keep running.

A native encoder holds the GIL from start to end. These make it call into Python often, where the GIL changes hands.
"""

import json
from typing import Any

from pydantic_core import from_json, to_json

HEAVY_VALUES = 8192  # work on more values than this is kept off event loops and shared threads
HEAVY_BYTES = 256 << 10

_LONG = 32


def dumps(value: Any) -> bytes:
    """Generators in `value` are written as arrays."""
    return to_json(_yielding(value))


def loads(data: bytes) -> Any:
    return from_json(data) if len(data) < HEAVY_BYTES else json.loads(data, object_hook=lambda values: values)


def _yielding(value: Any, depth: int = 4) -> Any:
    if not depth or not isinstance(value, dict | list):
        return value
    if isinstance(value, dict):
        return {name: _yielding(each, depth - 1) for name, each in value.items()}
    if len(value) > _LONG and not isinstance(value[-1], dict | list):
        return (each for each in value)
    return (_yielding(each, depth - 1) for each in value)
