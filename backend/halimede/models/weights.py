"""Reads slices of a checkpoint's tensors, one at a time, so that no rank holds more than its share."""

import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from halimede.config.checkpoint import read_json
from halimede.protocol.errors import LoadError

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Weights:
    """The safetensors files of a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        self._read: set[str] = set()
        sizes = dict.fromkeys(DTYPES.values(), 0)
        for file in _shards(folder):
            try:
                with safe_open(file, "pt") as shard:
                    for name in shard.keys():  # noqa: SIM118 (it is no dict)
                        self._files[name] = file
                        stored = shard.get_slice(name)
                        if stored.get_dtype() in DTYPES:
                            sizes[DTYPES[stored.get_dtype()]] += torch.Size(stored.get_shape()).numel()
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{file}: missing, truncated or not safetensors: {error}") from None
        self.dtype = max(sizes, key=sizes.__getitem__)  # the type of most of the weights

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        """The tensor of this name and shape, cut to `parts` along its first dimensions."""
        if name not in self._files:
            raise LoadError(f"{self.folder}: the checkpoint has no tensor {name}")
        self._read.add(name)
        with safe_open(self._files[name], "pt") as shard:
            stored = shard.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                found = stored.get_shape()
                raise LoadError(f"{self._files[name]}: {name} has shape {found}, but config.json implies {list(shape)}")
            if stored.get_dtype() not in DTYPES:
                raise LoadError(f"{self._files[name]}: {name} is {stored.get_dtype()}, not one of {', '.join(DTYPES)}")
            return stored[_slices(parts)]

    def unread(self, prefix: str) -> list[str]:
        return sorted(name for name in self._files.keys() - self._read if name.startswith(prefix))


class RandomWeights(Weights):
    """Weights for `--load-format dummy`: the same on every run and under every layout."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self.folder, self.dtype = folder, dtype
        self._files, self._read = {}, set()

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        if len(shape) == 1:
            return torch.full(shape, float(name.endswith("weight")))[_slices(parts)]
        # Drawing billions of numbers takes minutes, so rows are overlapping windows of one short random run.
        run = torch.randn(sum(shape), generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) * 0.02
        return run.to(self.dtype).as_strided(shape, [1] * len(shape))[_slices(parts)].contiguous()


def _slices(parts: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in parts) or (slice(None),)


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
            raise LoadError(f"{index}: weight_map must map tensor names to file names")
        return [folder / name for name in sorted(set(names.values()))]
    single = folder / "model.safetensors"
    files = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    if not files:
        raise LoadError(f"{folder}: no model.safetensors or other .safetensors file")
    return files
