"""Reads slices of the tensors in safetensors and .bin files, one at a time."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from halimede.config.caches import fingerprint
from halimede.config.gguf import INDEX
from halimede.config.hub import ADAPTER_WEIGHTS, WEIGHT_FILES, read_index
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {"I32": torch.int32, "I64": torch.int64, "I8": torch.int8, "U8": torch.uint8}
DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.uint8}


class Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a name, if nothing here reads it


class TensorFiles:
    """The safetensors files of a folder, or else its older .bin files."""

    def __init__(self, folder: Path) -> None:
        self.stored: dict[str, Stored] = {}
        self._pickle: tuple[Path, dict[str, torch.Tensor]] | None = None  # the .bin file that was last read
        files = weight_files(folder)
        index = next((file for kind in WEIGHT_FILES if (file := folder / f"{kind}.index.json").exists()), None)
        places = read_index(index) if index and len(files) > 1 else {}
        for file in files:
            for name, stored in self._describe(file).items():
                if name in self.stored and name not in places:
                    raise LoadError(f"{file}: {name} is in {self.stored[name].file.name} too; remove the stale file")
                if name not in self.stored or folder / places[name] == file:
                    self.stored[name] = stored

    def read(self, name: str, *parts: range) -> torch.Tensor:
        """The tensor, cut to `parts` along its first dimensions."""
        file, shape, dtype = self.stored[name]
        if file.suffix == ".bin":
            return self._unpickled(file)[name].detach()[slices(parts) if shape else ()].contiguous()
        with _opened(file) as shard:
            found = shard.get_slice(name)[slices(parts)] if shape else shard.get_tensor(name)
        return found.view(torch.uint8) if dtype == torch.uint8 else found

    def release(self) -> None:
        """Let go of any file that was kept open between reads."""
        self._pickle = None

    def _describe(self, file: Path) -> dict[str, Stored]:
        if file.suffix == ".bin":
            return {name: Stored(file, tuple(t.shape), t.dtype) for name, t in self._unpickled(file).items()}
        with _opened(file) as shard:
            parts = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (it is no dict)
            return {
                name: Stored(file, tuple(part.get_shape()), DTYPES.get(part.get_dtype(), part.get_dtype()))
                for name, part in parts.items()
            }

    def _unpickled(self, file: Path) -> dict[str, torch.Tensor]:
        """weights_only runs none of the file's code. Only the zip format, torch's since 1.6, can be mapped."""
        if not self._pickle or self._pickle[0] != file:
            self.release()
            try:
                tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            except Exception as error:  # unpickling raises nearly anything, and advises turning the check off
                cause = type(error).__name__
                raise LoadError(f"{file}: missing, truncated, or holding more than tensors ({cause})") from None
            if not isinstance(tensors, dict) or not all(isinstance(t, torch.Tensor) for t in tensors.values()):
                raise LoadError(f"{file}: expected tensors by name")
            self._pickle = file, tensors
        return self._pickle[1]


def slices(parts: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file}: missing, truncated or not safetensors: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return sorted({Path(tensor["file"]) for tensor in read_json(folder / INDEX)["tensors"].values()})
    for single, pattern in WEIGHT_FILES.items():
        index, files = folder / f"{single}.index.json", sorted(folder.glob(pattern))
        files = [file for file in files if file.name not in ADAPTER_WEIGHTS]
        if folder / single in files:  # as in transformers, it wins over an index that an earlier save left
            return [folder / single]
        # A download of only the .bin files may still bring the safetensors' index along.
        if index.exists() and (files or not any(folder.glob("pytorch_model*.bin"))):
            return [folder / name for name in sorted(set(read_index(index).values()))]
        if files:
            return files
    raise LoadError(f"{folder}: no model.safetensors, other .safetensors file or pytorch_model.bin")


def fingerprints(folder: Path) -> tuple[str, ...]:
    """Of its weights, or none if it has none."""
    try:
        return tuple(map(fingerprint, weight_files(folder)))
    except (LoadError, OSError):
        return ()
