"""Reads a GGUF model's header, and writes out what it holds as the small files of a usual checkpoint.

The library takes seconds over a vocabulary, so that folder is kept in the cache. All other code reads only the folder.
"""

import atexit
import hashlib
import json
import math
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from halimede.config.caches import cache_home, fingerprint
from halimede.config.gguf_settings import small_files
from halimede.protocol.errors import LoadError

INDEX = "gguf.json"  # each tensor's file, type, shape and offset
MAX_ENTRIES = 4_000_000  # in all of a header's arrays together
MAX_KEYS = 100_000  # and tensors
_KEPT_FOLDERS = 64
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)


def choose_file(folder: Path, tag: str | None) -> Path:
    """The folder's only model, or its only one of a type such as Q4_K_M. Of a split model, its first file."""
    files = [
        file for depth in ("*", "*/*") for file in sorted(folder.glob(f"{depth}.gguf")) if "mmproj" not in file.name
    ]
    firsts = [file for file in files if not (split := _SPLIT.search(file.name)) or int(split[1]) == 1]
    named = re.compile(rf"(^|[-._]){re.escape(tag or '')}\.gguf$", re.IGNORECASE)
    found = [file for file in firsts if tag is None or named.search(_SPLIT.sub(".gguf", file.name))]
    if len(found) != 1:
        listed = ", ".join(file.name for file in found or firsts) or "none"
        raise LoadError(
            f"model: {folder} has {len(found)} GGUF models{f' of type {tag}' if tag else ''}; name one, or its type as "
            f"in NAME:Q4_K_M (there are: {listed})"
        )
    return found[0]


def unpack(file: Path) -> Path:
    """The folder for a GGUF file, or for the split model that it is a part of."""
    files = [file.absolute()]
    if split := _SPLIT.search(file.name):
        names = (f"{file.name[: split.start()]}-{at:05}-of-{split[2]}.gguf" for at in range(1, int(split[2]) + 1))
        files = [files[0].with_name(name) for name in names]
    for part in files or [file]:
        if not part.is_file():
            raise LoadError(f"{part}: there is no such file")
    code = b"".join(module.read_bytes() for module in sorted(Path(__file__).parent.glob("gguf*.py")))
    digest = hashlib.sha256(repr([(part, fingerprint(part)) for part in files]).encode() + code).hexdigest()
    folder = cache_home() / "gguf" / f"{file.stem[:100]}-{digest[:16]}"
    with suppress(OSError):
        if (folder / "sha256").read_bytes() == _seal(folder):
            return folder

    contents = _read(files)
    try:
        return _write(contents, folder)
    except OSError:  # a cache is never a reason not to start
        scratch = Path(tempfile.mkdtemp(prefix="halimede-gguf-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _write(contents, scratch / folder.name)


def _write(contents: dict[str, Any], folder: Path) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[_KEPT_FOLDERS:]:
        shutil.rmtree(old, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    for name, values in contents.items():  # each appears whole, and a process beside this one writes the same
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            json.dump(values, draft)
        Path(draft.name).replace(folder / name)
    (folder / "sha256").write_bytes(_seal(folder))
    return folder


def _seal(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.json")))).digest()


def _read(files: list[Path]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, dict[str, Any]] = {}
    small: dict[str, list[float]] = {}
    size = count = 0
    for file in files:
        try:
            reader = _reader(file)
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
            for tensor in reader.tensors:
                shape = [int(length) for length in reversed(tensor.shape)]
                tensors[tensor.name] = {"file": str(file), "type": tensor.tensor_type.name, "shape": shape}
                tensors[tensor.name]["offset"] = int(tensor.data_offset)
                size, count = size + int(tensor.n_bytes), count + int(tensor.n_elements)
                if tensor.name.startswith("rope_"):
                    small[tensor.name] = tensor.data.tolist()
        except (OSError, ValueError, LookupError, OverflowError, TypeError, RecursionError) as error:
            raise LoadError(f"{file}: truncated, or not valid GGUF: {error}") from None
    if (parts := metadata.get("split.count") or 1) != len(files):
        raise LoadError(
            f"{files[0]}: is one of {parts} files, which must keep their names, as in NAME-00001-of-{parts:05}"
        )
    try:
        contents = small_files(metadata, {name: each["shape"] for name, each in tensors.items()}, small)
        if size < 2 * count:
            contents["config.json"]["quantization_config"] = {"quant_method": "gguf", "bits": 8 * size / count}
        return contents | {INDEX: {"architecture": metadata["general.architecture"], "tensors": tensors}}
    except KeyError as error:
        raise LoadError(f"{files[0]}: its header has no {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise LoadError(f"{files[0]}: {error}") from None


def _reader(file: Path) -> Any:
    """The library's reader, made to check each count and size against the file before it acts on it."""
    import gguf
    import numpy as np

    class Checked(gguf.GGUFReader):
        entries = 0

        def _get(self, offset: Any, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            """A plain array too, which is several times quicker to make than the library's slice of a memory map."""
            kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            if int(offset) + kind.itemsize * int(count) > len(self.data):
                raise ValueError(f"it ends at byte {len(self.data)}, before all that its header promises")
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
            for field in fields:
                *_, dims, kind, offset = field.parts
                values, size = gguf.GGML_QUANT_SIZES.get(kind[0].item(), (0, 0))
                if not values or not len(dims) or int(dims[0]) % values:
                    raise ValueError(f"{field.name} has the unknown type {kind[0]}, or a shape that does not fit it")
                end = int(start_offs) + int(offset[0]) + math.prod(map(int, dims)) // values * size
                if end > len(self.data):
                    raise ValueError(f"{field.name} ends at byte {end}, and the file at {len(self.data)}")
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
