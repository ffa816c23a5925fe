"""A GGUF model's tensors, as transformers' checkpoints have them."""

import math
from functools import lru_cache

import gguf
import numpy as np
import torch
from loguru import logger
from torch import Tensor

from halimede.config.checkpoint import Checkpoint
from halimede.config.gguf import INDEX
from halimede.config.text import read_json
from halimede.kernels.weights.formats import GROUP, Part, Quantized, as_floats, joined
from halimede.models.weights.base import Reader, Weights, around
from halimede.models.weights.files import FLOATS, Stored, slices
from halimede.models.weights.gguf_blocks import TYPES
from halimede.models.weights.gguf_names import model_views
from halimede.models.weights.gguf_views import View
from halimede.protocol.errors import LoadError

_PLAIN = FLOATS | {"I32": torch.int32}


class GgufWeights(Weights):
    def __init__(self, checkpoint: Checkpoint) -> None:
        index = read_json(checkpoint.path / INDEX)
        self._tensors, files = index["tensors"], sorted({each["file"] for each in index["tensors"].values()})
        shapes = {name: tuple(each["shape"]) for name, each in self._tensors.items()}
        try:
            self._views = model_views(index["architecture"], shapes, checkpoint.config)
        except (ValueError, LookupError, ArithmeticError, TypeError, RuntimeError) as error:
            raise LoadError(f"{files[0]}: its tensors do not fit its header: {error!r:.200}") from None
        own = {name: self._tensors[view.sources[0]] for name, view in self._views.items()}
        stored = {name: Stored(own[name]["file"], view.shape, own[name]["type"]) for name, view in self._views.items()}
        super().__init__(self._tensors["token_embd.weight"]["file"], stored)
        self._computed = lru_cache(1)(self._whole)

        kinds = {each["type"] for name, each in self._tensors.items() if not name.startswith(("v.", "mm."))}
        self.dtype = torch.float32 if kinds == {"F32"} else torch.bfloat16 if "BF16" in kinds else torch.float16
        if others := sorted(kinds - TYPES.keys() - _PLAIN.keys()):
            logger.warning("{} has tensors of type {}, which are widened to 16 bits", self.source, ", ".join(others))

    def expect(self, name: str, shape: tuple[int, ...] | None, *dtypes: torch.dtype) -> Stored:
        """Files add and drop dimensions of size 1 as they like."""
        found = self.shape(name)
        alike = shape and found and [size for size in shape if size != 1] == [size for size in found if size != 1]
        return super().expect(name, None if alike else shape, *dtypes)

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        if self.expect(name, shape).shape == shape and len(shape) == 2:
            rows, columns = (*parts, *(range(size) for size in shape[len(parts) :]))
            return as_floats(self.reader(name, shape, None, False)[0](rows, columns))
        return self._whole(name).reshape(shape)[slices(parts)]

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.read(name, shape)

    def reader(self, name: str, shape: tuple[int, ...], expert: int | None, transposed: bool) -> tuple[Reader, int]:
        kind, view, first = self.expect(name, shape).dtype, self._views[name], (expert or 0) * shape[-2]

        def read(rows: range, columns: range) -> Part:
            if view.compute or view.shape[-1] != shape[-1]:
                whole = self._computed(name).reshape(-1, shape[-1])
                return whole[first + rows.start : first + rows.stop, columns.start : columns.stop]
            wanted = torch.arange(first + rows.start, first + rows.stop)
            wanted = view.rows(wanted) if view.rows else wanted
            if view.columns is None:
                return self._gather(view, wanted, columns)
            return _take_columns(
                self._gather(view, wanted, range(shape[-1])), view.columns[columns.start : columns.stop]
            )

        return read, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[str(kind)]][0]

    def release(self) -> None:
        self._computed.cache_clear()

    def _whole(self, name: str) -> Tensor:
        view, parts = self._views[name], []
        for source in view.sources:
            shape = self._tensors[source]["shape"]
            parts.append(as_floats(self._load(source, range(math.prod(shape[:-1])), range(shape[-1]))).reshape(shape))
        values = view.compute(*(part.float() for part in parts)) if view.compute else torch.cat(parts)
        return values[view.rows(torch.arange(view.shape[0]))] if view.rows else values

    def _gather(self, view: View, rows: Tensor, columns: range) -> Part:
        """These rows of the view's sources, which lie one below another."""
        parts, places, first = list[Part](), torch.empty_like(rows), 0
        for source in view.sources:
            count = math.prod(self._tensors[source]["shape"][:-1])
            if (own := (rows >= first) & (rows < first + count)).any():
                start, stop = int(rows[own].min()), int(rows[own].max()) + 1
                places[own] = rows[own] - start + sum(map(len, parts))
                parts.append(self._load(source, range(start - first, stop - first), columns))
            first += count
        if len({part.format if isinstance(part, Quantized) else part.dtype for part in parts}) > 1:
            parts = [as_floats(part).float() for part in parts]
        whole = joined(parts, parts[0].dtype if isinstance(parts[0], Tensor) else self.dtype)
        return whole if torch.equal(places, torch.arange(len(whole))) else whole[places]

    def _load(self, name: str, rows: range, columns: range) -> Part:
        """It is read and not mapped, so that the file takes up none of this process's memory."""
        tensor = self._tensors[name]
        kind = gguf.GGMLQuantizationType[tensor["type"]]
        count, size = gguf.GGML_QUANT_SIZES[kind]
        blocks, wanted = tensor["shape"][-1] // count, around(columns, count)
        try:
            start = tensor["offset"] + rows.start * blocks * size
            data = np.fromfile(tensor["file"], np.uint8, len(rows) * blocks * size, offset=start)
            cut = torch.from_numpy(data.reshape(len(rows), blocks, size)[:, wanted.start : wanted.stop])
            first, last = columns.start % count, columns.start % count + len(columns)
            if kind.name in _PLAIN:
                return cut.flatten(1).contiguous().view(_PLAIN[kind.name])
            if kind.name in TYPES:
                return TYPES[kind.name](cut).columns(first, last)
            return torch.from_numpy(gguf.quants.dequantize(cut.flatten(1).contiguous().numpy(), kind)[:, first:last])
        except (OSError, ValueError, NotImplementedError) as error:
            raise LoadError(f"{tensor['file']}: {name}, of type {kind.name}, cannot be read: {error}") from None


def _take_columns(part: Part, columns: Tensor) -> Part:
    """A quantized matrix stays so if they come in whole groups."""
    breaks = torch.nonzero(columns.diff() != 1)[:, 0] + 1
    run = math.gcd(len(columns), int(columns[0]), *breaks.tolist(), *columns[breaks].tolist())
    if isinstance(part, Quantized) and run % GROUP == 0:
        return part.take_groups(columns[::GROUP] // GROUP, run // GROUP)
    return as_floats(part)[:, columns]
