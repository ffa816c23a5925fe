"""Checkpoints in transformers' layout: floats, and the quantized dialects that `quantization_config` names."""

from pathlib import Path

import torch
from torch import Tensor

from halimede.config.quantization import Quantization
from halimede.kernels.weights.formats import as_floats
from halimede.models.weights import packed, scaled
from halimede.models.weights.base import Reader, Weights
from halimede.models.weights.files import FLOATS, TensorFiles
from halimede.models.weights.layer import StoredLayer
from halimede.protocol.errors import LoadError

# The kernels work scales for activations out from the values that they meet.
_CALIBRATIONS = ("input_scale", "input_global_scale", "activation_scale", "input_zero_point", "output_scale", "q_scale")
# Only an FP8 cache reads these, and 16-bit checkpoints have them too.
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")


class CheckpointWeights(Weights):
    def __init__(self, folder: Path, quantization: Quantization | None = None) -> None:
        self.files, self._quantization = TensorFiles(folder), quantization
        super().__init__(folder, self.files.stored)
        self._read |= {name for name in self._stored if quantization and name.endswith(_CALIBRATIONS)}
        self._read |= {name for name in self._stored if name.endswith(CACHE_SCALES)}
        if quantization and not any(stored.dtype not in FLOATS.values() for stored in self._stored.values()):
            raise LoadError(
                f"{folder}: its quantization_config names {quantization.method}, but no tensor is quantized"
            )
        self.dtype = max(FLOATS.values(), key=self._count)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._dialect(name) is not None

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> Tensor:
        if len(shape) == 2 and self._dialect(name):  # as in a vision encoder, which runs on floats
            (part,) = self.matrix(name, shape, *parts[:2]).load()  # type: ignore[arg-type]
            return as_floats(part)
        self.expect(name, shape, *FLOATS.values())
        return self.files.read(name, *parts)

    def reader(self, name: str, shape: tuple[int, ...], expert: int | None, transposed: bool) -> tuple[Reader, int]:
        if self._quantization and (dialect := self._dialect(name)):
            self._excuse_empty_bias(name.removesuffix("weight") + "bias")
            return dialect(StoredLayer(self, self.files, self._quantization, name, shape, expert, transposed))
        self.expect(name, (*shape[:-2], shape[-1], shape[-2]) if transposed else shape, *FLOATS.values())

        def read(rows: range, columns: range) -> Tensor:
            parts = (columns, rows) if transposed else (rows, columns)
            found = self.files.read(name, *([] if expert is None else [range(expert, expert + 1)]), *parts)
            found = found if expert is None else found[0]
            return found.T if transposed else found

        return read, 0

    def read_integers(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.expect(name, shape, torch.int32, torch.int64)
        return self.files.read(name)

    def quantized_names(self) -> set[str]:
        modules = {name.rpartition(".")[0] + ".weight" for name in self._stored}
        return set(filter(self._dialect, modules | {name.removesuffix("_blocks") for name in self._stored}))

    def release(self) -> None:
        self.files.release()

    def _excuse_empty_bias(self, name: str) -> None:
        """AutoGPTQ writes a bias of zeros for a layer that has none."""
        if name in self._stored and name not in self._read and not self.files.read(name).any():
            self._read.add(name)

    def _dialect(self, name: str) -> "packed.Dialect | None":
        """A layer's own tensors show how it is stored, so one that was left alone needs no list."""
        if self._quantization is None:
            return None
        method, stored = self._quantization.method, self._stored
        if name.removesuffix("weight") + "qweight" in stored and method in ("awq", "gptq"):
            return packed.awq if method == "awq" else packed.gptq
        if f"{name}_scale_2" in stored or f"{name}_global_scale" in stored:
            return scaled.nvfp4
        if f"{name}_packed" in stored:
            return scaled.mxfp4 if stored[f"{name}_packed"].dtype == torch.uint8 else packed.compressed
        if f"{name}_blocks" in stored:
            return scaled.mxfp4
        if method == "fp8" and name in stored and stored[name].dtype == torch.int8:  # DeepSeek-V4's experts
            return scaled.mxfp4
        return scaled.bytewise if name in stored and stored[name].dtype in scaled.BYTES else None

    def _count(self, dtype: torch.dtype) -> int:
        matrices = (stored for name, stored in self._stored.items() if stored.dtype == dtype and "scale" not in name)
        return sum(torch.Size(stored.shape).numel() for stored in matrices)
