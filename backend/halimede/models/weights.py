"""Reads slices of a checkpoint's tensors, one at a time, so that no rank holds more than its share."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from halimede.config.checkpoint import read_json
from halimede.protocol.errors import LoadError

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a name, if it is none of DTYPES


class Weights:
    """The safetensors files of a folder, or else its older .bin files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stored: dict[str, _Stored] = {}
        self._read: set[str] = set()
        self._pickle: tuple[Path, dict[str, torch.Tensor]] | None = None  # the .bin file that was last read
        for file in weight_files(folder):
            if file.suffix == ".bin":
                for name, tensor in self._unpickled(file).items():
                    known = tensor.dtype in DTYPES.values()
                    self._stored[name] = _Stored(
                        file, tuple(tensor.shape), tensor.dtype if known else str(tensor.dtype)
                    )
                continue
            with _opened(file) as shard:
                for name in shard.keys():  # noqa: SIM118 (it is no dict)
                    shape, kind = shard.get_slice(name).get_shape(), shard.get_slice(name).get_dtype()
                    self._stored[name] = _Stored(file, tuple(shape), DTYPES.get(kind, kind))
        self.dtype = max(DTYPES.values(), key=self._count)  # the type of most of the weights

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        """The tensor of this name and shape, cut to `parts` along its first dimensions."""
        if name not in self._stored:
            raise LoadError(f"{self.folder}: the checkpoint has no tensor {name}")
        self._read.add(name)
        file, found, dtype = self._stored[name]
        if isinstance(dtype, str):
            raise LoadError(f"{file}: {name} is {dtype}, not one of {', '.join(DTYPES)}")
        if found != shape:
            raise LoadError(f"{file}: {name} has shape {list(found)}, but config.json implies {list(shape)}")
        if file.suffix == ".bin":
            return self._unpickled(file)[name].detach()[_slices(parts)].contiguous()
        with _opened(file) as shard:
            return shard.get_slice(name)[_slices(parts)]

    def release(self) -> None:
        """Let go of any file that was kept open between reads."""
        self._pickle = None

    def unread(self, prefix: str) -> list[str]:
        return sorted(name for name in self._stored.keys() - self._read if name.startswith(prefix))

    def _count(self, dtype: torch.dtype) -> int:
        return sum(torch.Size(stored.shape).numel() for stored in self._stored.values() if stored.dtype == dtype)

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


class RandomWeights(Weights):
    """Weights for `--load-format dummy`: the same on every run and under every layout."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder, self.dtype = folder, dtype
        self._stored, self._read, self._pickle = {}, set(), None

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))[_slices(parts)]
        # Drawing billions of numbers takes minutes, so rows are overlapping windows of one short random run.
        run = torch.randn(sum(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.02
        return run.to(self.dtype).as_strided(shape, [1] * len(shape))[_slices(parts)].contiguous()


def _slices(parts: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise LoadError(f"{file}: missing, truncated or not safetensors: {error}") from None


def weight_files(folder: Path) -> list[Path]:
    for single, pattern in (("model.safetensors", "*.safetensors"), ("pytorch_model.bin", "pytorch_model*.bin")):
        index, files = folder / f"{single}.index.json", sorted(folder.glob(pattern))
        # A download of only the .bin files may still bring the safetensors' index along.
        if index.exists() and (files or not any(folder.glob("pytorch_model*.bin"))):
            names = read_json(index).get("weight_map")
            if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
                raise LoadError(f"{index}: weight_map must map tensor names to file names")
            return [folder / name for name in sorted(set(names.values()))]
        if files:
            return [folder / single] if folder / single in files else files
    gguf = "; GGUF is not read" if any(folder.glob("*.gguf")) else ""
    raise LoadError(f"{folder}: no model.safetensors, other .safetensors file or pytorch_model.bin{gguf}")
