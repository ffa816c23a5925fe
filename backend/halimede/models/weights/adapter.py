"""Reads a LoRA adapter's tensors, and cuts them as one rank's matrices are cut."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from halimede.config.lora import AdapterConfig, content_digest, read_weights
from halimede.kernels.weights.formats import Origin, Quantized
from halimede.kernels.weights.lora import Lora, Pair
from halimede.protocol.errors import LoadError

_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer|bert|roberta)\.)+")  # they vary by version
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?|(?:base_layer\.)?weight)"
)
_TABLES = ("embed_tokens", "lm_head", "wte")  # PEFT saves copies of these beside an adapter that is for one of them


@dataclass
class AdapterWeights:
    base: str | None  # as the adapter names it
    pairs: dict[str, Pair] = field(default_factory=dict)  # by module; B is scaled
    tables: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, digest: bytes) -> "AdapterWeights":
        settings, (file, data) = AdapterConfig.read(folder), read_weights(folder)
        if content_digest(settings, data) != digest:
            raise LoadError(f"{folder}: its files have changed since it was added")
        found, halves = cls(settings.base_model_name_or_path), dict[tuple[str, bool], dict[str, Tensor]]()
        for name, tensor in _tensors(file, data).items():
            match = _TENSOR.fullmatch(name)
            if not (match and (match[3] or match[1].endswith(_TABLES))):
                raise LoadError(f"{file}: {name:.200} is no part of plain LoRA; merge the adapter into its base")
            if tensor.dim() != 2 or not tensor.is_floating_point():
                raise LoadError(f"{file}: {name:.200} must be a matrix of floats")
            if match[3]:
                halves.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor.float()
            else:
                found.tables[module_of(match[1])] = tensor
        for (module, embedding), pair in halves.items():
            rank, scale = settings.rank_and_scale(module)
            if len(pair) < 2 or not len(pair["A"]) == pair["B"].shape[1] == rank:
                raise LoadError(f"{file}: {module:.200} needs a lora_A and a lora_B of rank {rank}, as its config says")
            a, b = (pair["B"].T, pair["A"].T * scale) if embedding else (pair["A"], pair["B"] * scale)
            if not (a.isfinite().all() and b.isfinite().all()):
                raise LoadError(f"{file}: {module:.200} has a weight that is not finite")
            found.pairs[module_of(module)] = a, b
        if not found.pairs:
            raise LoadError(f"{file}: holds no LoRA weights")
        return found

    def cut(self, lora: Lora) -> list[Pair | None]:
        """For each of a matrix's parts. Raises LoadError if a shape is wrong."""
        return [self._cut(part) for part in lora.parts]

    def check_table(self, lora: Lora) -> None:
        """A saved table must be the model's own. If that is quantized, only a gross change shows."""
        (origin, *_), *_ = lora.parts
        if (saved := self.tables.get(module := module_of(origin.name))) is not None:
            self._check_shape(origin, tuple(saved.shape))
            (ours,) = lora.base.load()
            allowed, theirs = 0.5 if isinstance(ours, Quantized) else 0.01, saved[torch.as_tensor(origin.rows)].float()
            error = ((ours.dequantize() if isinstance(ours, Quantized) else ours.float()) - theirs).norm(dim=1)
            if (error > allowed * (theirs.norm(dim=1) + theirs.norm(dim=1).median())).any():
                raise LoadError(f"it holds a {module} that is not this model's, and Halimede lacks saved modules")

    def _cut(self, origins: list[Origin]) -> Pair | None:
        first = origins[0]
        if (pair := self.pairs.get(module_of(first.name))) is None:
            return None
        self._check_shape(first, (len(pair[1]), pair[0].shape[1]))
        a = pair[0][:, first.columns.start : first.columns.stop]
        b = torch.cat([pair[1][torch.as_tensor(origin.rows, dtype=torch.int64)] for origin in origins])
        return (b.T, a.T) if first.flipped else (a, b)

    def _check_shape(self, origin: Origin, shape: tuple[int, ...]) -> None:
        if shape != origin.shape:
            sizes = f"is {list(shape)} there and {list(origin.shape)} here"
            raise LoadError(f"it is for another base model ({self.base!s:.200}): {module_of(origin.name)} {sizes}")


def module_of(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".weight")


def _tensors(file: Path, data: bytes) -> dict[str, Tensor]:
    """weights_only runs none of a .bin file's code."""
    try:
        pickled = file.suffix == ".bin"
        tensors = torch.load(io.BytesIO(data), "cpu", weights_only=True) if pickled else safetensors.torch.load(data)
        return {str(name): tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # both raise nearly anything
        raise LoadError(f"{file}: truncated, or holding more than tensors ({type(error).__name__})") from None
