"""Writes a stream of tensors as safetensors files."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from halimede.models.weights.files import DTYPES
from halimede.protocol.errors import LoadError

_LARGE_BYTES, _PART_BYTES = 8 << 20, 64 << 20
_NAMES = {dtype: name for name, dtype in reversed(DTYPES.items())}


class PartWriter:
    """It writes over the files of a `spare` folder where it can, which is several times faster than making new ones.

    The safetensors library cannot do that.
    """

    def __init__(self, folder: Path, spare: Path | None = None) -> None:
        self._folder, self._spare = folder, defaultdict[int, list[Path]](list)
        for file in spare.glob("part-*.safetensors") if spare else ():
            self._spare[file.stat().st_size].append(file)

    def write(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Each is copied or written before the next is asked for, since a trainer may gather all into one buffer."""
        held: dict[str, Tensor] = {}
        size = 0
        for name, tensor in tensors:
            if tensor.dtype not in _NAMES:
                raise LoadError(f"{name:.200} is {tensor.dtype}, which no checkpoint holds")
            large = tensor.nbytes >= _LARGE_BYTES
            held[name], size = tensor.detach().to("cpu", copy=not large).contiguous(), size + tensor.nbytes
            if large or size >= _PART_BYTES:
                self._write_file(held)
                held, size = {}, 0
        if held:
            self._write_file(held)

    def _write_file(self, tensors: dict[str, Tensor]) -> None:
        ordered = sorted(tensors.items(), key=lambda each: -each[1].itemsize)  # so that each is aligned
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, tensor in ordered:
            start, end = end, end + tensor.nbytes
            entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 64)
        file = self._folder / f"part-{secrets.token_hex(8)}.safetensors"
        try:
            if reused := self._spare[8 + len(header) + end]:
                reused.pop().rename(file)
            with file.open("r+b" if file.exists() else "wb") as stream:
                stream.write(len(header).to_bytes(8, "little") + header)
                stream.writelines(tensor.view(-1).view(torch.uint8).numpy().data for _, tensor in ordered)
        except OSError as error:
            raise LoadError(f"{self._folder} cannot take the weights: {error.strerror}; set TMPDIR") from None
