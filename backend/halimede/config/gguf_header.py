"""Reads the headers of a GGUF model's files, and checks them against the files and against each other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halimede.protocol.errors import LoadError

MAX_ENTRIES = 4_000_000  # in all of a header's arrays together
MAX_KEYS = 100_000  # and tensors


@dataclass
class Header:
    """Of all the parts of a model."""

    parts: int
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's file, type, shape and offset
    rope: dict[str, list[float]] = field(default_factory=dict)  # the tensors of frequencies
    weight_bytes: int = 0
    weights: int = 0
    _read: int = 0  # parts

    def add(self, file: Path, name: str, download: Callable[[int], None] | None = None) -> None:
        """Reads the next part, which errors call `name`.

        With `download`, the file is empty but for as many of its first bytes as that has been called for.
        """
        try:
            reader = _reader(file, download or (lambda _: None))
            own = {key: value.contents() for key, value in reader.fields.items()}
        except (OSError, ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
            raise LoadError(f"{name}: truncated, or not valid GGUF: {error}") from None
        self._check_place(name, own)
        self.metadata = own | self.metadata
        for tensor in reader.tensors:
            if tensor.name in self.tensors:
                raise LoadError(f"{name}: {tensor.name} is in {self.tensors[tensor.name]['file']} too")
            self.tensors[tensor.name] = {
                "file": name,
                "type": tensor.tensor_type.name,
                "shape": [int(length) for length in reversed(tensor.shape)],
                "offset": int(tensor.data_offset),
            }
            self.weight_bytes += int(tensor.n_bytes)
            self.weights += int(tensor.n_elements)
            if tensor.name.startswith("rope_"):
                self.rope[tensor.name] = [1.0] * tensor.data.size if download else tensor.data.tolist()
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


def _reader(file: Path, download: Callable[[int], None]) -> Any:
    """The library's reader, made to check each count and size against the file before it acts on it."""
    import gguf
    import numpy as np

    class Checked(gguf.GGUFReader):
        entries = 0
        in_header = True

        def _get(self, offset: Any, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            """A plain array too, which is several times quicker to make than the library's slice of a memory map."""
            kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            end = int(offset) + kind.itemsize * int(count)
            if end > len(self.data):
                raise ValueError(f"it ends at byte {len(self.data)}, before all that its header promises")
            if self.in_header:
                download(end)
            return np.frombuffer(self.data.data, kind, int(count), int(offset))

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if raw_type == gguf.GGUFValueType.ARRAY:
                self.entries += (count := int(self._get(orig_offs + 4, np.uint64)[0]))
                self._check(count, self.entries, MAX_ENTRIES, "entries of arrays")
            return super()._get_field_parts(orig_offs, raw_type)

        def _build_fields(self, offs: int, count: int) -> int:
            self._check(count, count, MAX_KEYS, "keys")
            return super()._build_fields(offs, count)

        def _build_tensor_info(self, offs: int, count: int) -> Any:
            self._check(count, count, MAX_KEYS, "tensors")
            return super()._build_tensor_info(offs, count)

        def _build_tensors(self, start_offs: int, fields: Any) -> None:
            self.in_header = False
            for tensor in fields:
                *_, dims, kind, offset = tensor.parts
                values, size = gguf.GGML_QUANT_SIZES.get(kind[0].item(), (0, 0))
                if not values or not len(dims) or int(dims[0]) % values:
                    raise ValueError(f"{tensor.name} has the unknown type {kind[0]}, or a shape that does not fit it")
                end = int(start_offs) + int(offset[0]) + math.prod(map(int, dims)) // values * size
                if end > len(self.data):
                    raise ValueError(f"{tensor.name} ends at byte {end}, and the file at {len(self.data)}")
            super()._build_tensors(start_offs, fields)

        def _check(self, count: int, total: int, limit: int, what: str) -> None:
            if total > limit or count > len(self.data):
                raise ValueError(
                    f"its header claims {total} {what}; the file has {len(self.data)} bytes, and the limit is {limit}"
                )

    reader = Checked(file)
    if reader.byte_order != "I":
        raise ValueError("its byte order is not this machine's")
    return reader
