"""Reads the headers of a GGUF model's files, and checks them against the files and against each other.

The gguf library makes several arrays for each token of a vocabulary, which takes seconds. So this parses them itself.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from halimede.protocol.errors import LoadError

MAX_ENTRIES = 4_000_000  # in all of a header's arrays together
MAX_KEYS = 100_000  # and tensors
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's letter for each type
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass
class Header:
    """Of all the parts of a model."""

    parts: int
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's file, type, shape, offset and size
    rope: dict[str, list[float]] = field(default_factory=dict)  # the tensors of frequencies
    _read: int = 0  # parts

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {name: each["shape"] for name, each in self.tensors.items()}

    def add_file(self, file: Path) -> None:
        """Reads the next part."""
        try:
            with file.open("rb") as opened:
                self.add(str(file), file.stat().st_size, iter(partial(opened.read, 1 << 20), b""))
                for name in self.rope:
                    if (tensor := self.tensors[name])["file"] == str(file):
                        opened.seek(tensor["offset"])
                        self.rope[name] = list(struct.unpack(f"<{len(self.rope[name])}f", opened.read(tensor["size"])))
        except (OSError, struct.error) as error:
            raise LoadError(f"{file}: cannot be read as GGUF: {error}") from None

    def add(self, name: str, size: int, pieces: Iterator[bytes]) -> None:
        """The same from a file's first bytes. The tensors of frequencies are left as ones."""
        try:
            own, tensors = _Parser(size, pieces).header()
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise LoadError(f"{name}: truncated, or not valid GGUF: {error}") from None
        self._check_place(name, own)
        self.metadata = own | self.metadata
        for tensor, about in tensors:
            if tensor in self.tensors:
                raise LoadError(f"{name}: {tensor} is in {self.tensors[tensor]['file']} too")
            self.tensors[tensor] = about | {"file": name}
            if tensor.startswith("rope_"):
                self.rope[tensor] = [1.0] * min(math.prod(about["shape"]), MAX_KEYS)
        self._read += 1
        promised = self.metadata.get("split.tensors.count", len(self.tensors))
        if self._read == self.parts and promised != len(self.tensors):
            raise LoadError(f"{name}: the model should have {promised} tensors, and its files have {len(self.tensors)}")

    def _check_place(self, name: str, own: dict[str, Any]) -> None:
        parts, number = own.get("split.count") or 1, own.get("split.no", 0)
        if parts != self.parts:
            raise LoadError(f"{name}: is one of {parts} files, which must keep their names, as in NAME-00001-of-00003")
        if number != self._read:
            shown = number + 1 if isinstance(number, int) else number
            raise LoadError(f"{name}: its header says that it is part {shown!r:.20}; download this part again")
        if own.get("split.tensors.count") != (self.metadata or own).get("split.tensors.count"):
            raise LoadError(f"{name}: is a part of another model than the first file")


class _Parser:
    """It checks each count and length against the file's size before it acts on it."""

    def __init__(self, size: int, pieces: Iterator[bytes]) -> None:
        self._size, self._pieces, self._data = size, pieces, bytearray()
        self._at = self._entries = 0

    def header(self) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]:
        magic, version, tensors, keys = self._unpack("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not start as version 2 or 3 does, in little-endian order")
        self._check(tensors, MAX_KEYS, "tensors")
        self._check(keys, MAX_KEYS, "keys")
        metadata = {}
        for _ in range(keys):
            if (key := self._string()) in metadata:
                raise ValueError(f"it has the key {key!r:.80} twice")
            metadata[key] = self._value(self._unpack("I")[0])
        listed = [self._tensor() for _ in range(tensors)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        for name, about in listed:
            about["offset"] += self._at + -self._at % alignment
            if (end := about["offset"] + about["size"]) > self._size:
                raise ValueError(f"{name} ends at byte {end}, and the file at {self._size}")
        return metadata, listed

    def _tensor(self) -> tuple[str, dict[str, Any]]:
        import gguf

        name, (dimensions,) = self._string(), self._unpack("I")
        self._check(dimensions, 8, "dimensions")
        *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
        values, size = gguf.GGML_QUANT_SIZES.get(kind, (0, 0))
        if not values or not shape or not all(shape) or shape[0] % values:
            raise ValueError(f"{name} has the unknown type {kind}, or a shape that does not fit it")
        about = {"type": gguf.GGMLQuantizationType(kind).name, "shape": shape[::-1], "offset": offset}
        return name, about | {"size": math.prod(shape) // values * size}

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_NUMBERS[kind])[0]
        kind, count = self._unpack("IQ")
        self._entries += count
        self._check(self._entries, MAX_ENTRIES, "entries of arrays")
        if kind in _NUMBERS:
            return list(self._unpack(f"{count}{_NUMBERS[kind]}"))
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        (length,) = _LENGTH.unpack_from(self._data, self._take(8))
        start = self._take(length)
        return self._data[start : self._at].decode()

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + fields, self._data, self._take(struct.calcsize("<" + fields)))

    def _take(self, count: int) -> int:
        """Where the next so many bytes start."""
        start, self._at = self._at, self._at + count
        while self._at > len(self._data):
            if self._at > self._size or not (piece := next(self._pieces, b"")):
                raise ValueError(f"it ends at byte {self._size}, before all that its header promises")
            self._data += piece
        return start

    def _check(self, count: int, limit: int, what: str) -> None:
        if count > min(limit, self._size):
            raise ValueError(
                f"its header claims {count} {what}; the file has {self._size} bytes, and the limit is {limit}"
            )
