"""Reads a LoRA adapter's tensors, and cuts them as one rank's matrices are cut."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from halimede.config.lora import AdapterConfig, content_digest, read_weights
from halimede.kernels.weights.formats import Origin, Quantized, as_floats
from halimede.kernels.weights.lora import Lora, Pair, Update
from halimede.models.layers import Dense
from halimede.protocol.errors import LoadError

_WRAPPERS = re.compile(
    r"^((model|language_model|text_model|transformer|backbone|bert|roberta|mpnet|nomic_bert)\.)+"
)  # they vary by version
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(?:lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?|(?:base_layer\.)?weight)"
)
_MAGNITUDE = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_magnitude_vector(?:\.default)?(?:\.weight)?")
_HEAD = re.compile(
    r"(?:base_model\.model\.)?(?:\w+\.)?((?:score|classifier|pooler|head)\.(?:(?!lora_)\w+\.)?(?:weight|bias))"
)
_TABLES = ("embed_tokens", "lm_head", "wte")  # PEFT saves copies of these beside an adapter that is for one of them


@dataclass
class AdapterWeights:
    base: str | None  # as the adapter names it
    pairs: dict[str, Pair] = field(default_factory=dict)  # by module; B is scaled
    magnitudes: dict[str, Tensor] = field(default_factory=dict)  # DoRA's
    tables: dict[str, Tensor] = field(default_factory=dict)
    saved: dict[str, Tensor] = field(default_factory=dict)  # of a classifier's head, by their whole names
    _gains: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path, digest: bytes | None = None) -> "AdapterWeights":
        settings, (file, data) = AdapterConfig.read(folder), read_weights(folder)
        if digest and content_digest(settings, data) != digest:
            raise LoadError(f"{folder}: its files have changed since it was added")
        found, halves = cls(settings.base_model_name_or_path), dict[tuple[str, bool], dict[str, Tensor]]()
        for name, tensor in _tensors(file, data).items():
            if small := _MAGNITUDE.fullmatch(name) or _HEAD.fullmatch(name):
                if not (tensor.is_floating_point() and tensor.isfinite().all()):
                    raise LoadError(f"{file}: {name:.200} must hold finite floats")
                if small.re is _HEAD:
                    found.saved[small[1]] = tensor.float()
                else:
                    found.magnitudes[module_of(small[1])] = tensor.float()
                continue
            match = _TENSOR.fullmatch(name)
            if not (match and (match[3] or match[1].endswith(_TABLES))):
                raise LoadError(
                    f"{file}: {name:.200} is no part of LoRA or of a classifier's head; merge the adapter into its base"
                )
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
            if embedding and settings.use_dora:
                raise LoadError(f"{file}: Halimede lacks DoRA on an embedding; merge the adapter into its base")
            found.pairs[module_of(module)] = a, b
        wanted = {module: (len(b),) for module, (_, b) in found.pairs.items() if settings.use_dora}
        if wanted != {module: tuple(values.shape) for module, values in found.magnitudes.items()}:
            raise LoadError(f"{file}: its lora_magnitude_vector tensors do not fit use_dora, or its matrices")
        if not found.pairs:
            raise LoadError(f"{file}: holds no LoRA weights")
        return found

    def cut(self, lora: Lora) -> list[Update | None]:
        """For each of a matrix's parts. Raises LoadError if a shape is wrong."""
        return [self._cut(part) for part in lora.parts]

    def check_table(self, lora: Lora) -> None:
        """A saved table must be the model's own. If that is quantized, only a gross change shows."""
        (origin, *_), *_ = lora.parts
        if (saved := self.tables.get(module := module_of(origin.name))) is not None:
            self._check_shape(origin, tuple(saved.shape))
            (ours,) = lora.base.load()
            allowed, theirs = 0.5 if isinstance(ours, Quantized) else 0.01, saved[origin.row_numbers].float()
            error = (as_floats(ours).float() - theirs).norm(dim=1)
            if (error > allowed * (theirs.norm(dim=1) + theirs.norm(dim=1).median())).any():
                raise LoadError(
                    f"it holds a {module} that is not this model's, and only a classifier's head may be saved"
                )

    def head(self, layers: Sequence[Dense]) -> list[Dense]:
        """Those layers, with what it saved in their place. Raises LoadError if that does not fit."""
        own = {f"{layer.name}.{part}": getattr(layer, part) for layer in layers for part in ("weight", "bias")}
        for name, saved in self.saved.items():
            if own.get(name) is None or own[name].shape != saved.shape:
                raise LoadError(
                    f"it holds a {name} of shape {list(saved.shape)}, and this model has none; "
                    "serve the adapter as the model, or on a classifier with as many labels"
                )
        own |= self.saved
        layers = [replace(each, weight=own[f"{each.name}.weight"], bias=own[f"{each.name}.bias"]) for each in layers]
        return [self._merged(layer) if layer.name in self.pairs else layer for layer in layers]

    def _merged(self, layer: Dense) -> Dense:
        (a, b), (outputs, inputs) = self.pairs[layer.name], layer.weight.shape
        self._check_shape(Origin(layer.name, (outputs, inputs), range(outputs), range(inputs)), (len(b), a.shape[1]))
        weight = layer.weight + b @ a
        if self.magnitudes:
            weight *= (self.magnitudes[layer.name] / weight.norm(dim=1).clamp(min=1e-30))[:, None]
        return replace(layer, weight=weight)

    def _cut(self, origins: list[Origin]) -> Update | None:
        first = origins[0]
        if (pair := self.pairs.get(module_of(first.name))) is None:
            return None
        self._check_shape(first, (len(pair[1]), pair[0].shape[1]))
        a = pair[0][:, first.columns.start : first.columns.stop]
        rows = torch.cat([origin.row_numbers for origin in origins])
        if not self.magnitudes:
            return Update(pair[1][rows].T, a.T) if first.flipped else Update(a, pair[1][rows])
        return Update(a, pair[1][rows], self._gains_of(first, pair)[rows])

    def _gains_of(self, origin: Origin, pair: Pair) -> Tensor:
        """What brings each row of the updated matrix to its magnitude."""
        module = module_of(origin.name)
        if origin.flipped or origin.whole is None:
            raise LoadError(f"Halimede lacks DoRA on {module}; merge the adapter into its base")
        if module not in self._gains:
            base = origin.whole()
            updated = as_floats(base).float() + pair[1] @ pair[0]
            self._gains[module] = self.magnitudes[module] / updated.norm(dim=1).clamp(min=1e-30)
        return self._gains[module]

    def _check_shape(self, origin: Origin, shape: tuple[int, ...]) -> None:
        if shape != origin.shape:
            sizes = f"is {list(shape)} there and {list(origin.shape)} here"
            raise LoadError(f"it is for another base model ({self.base!s:.200}): {module_of(origin.name)} {sizes}")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def module_of(name: str) -> str:
    return unwrapped(name).removesuffix(".weight")


def _tensors(file: Path, data: bytes) -> dict[str, Tensor]:
    """weights_only runs none of a .bin file's code."""
    try:
        pickled = file.suffix == ".bin"
        tensors = torch.load(io.BytesIO(data), "cpu", weights_only=True) if pickled else safetensors.torch.load(data)
        return {str(name): tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:  # both raise nearly anything
        raise LoadError(f"{file}: truncated, or holding more than tensors ({type(error).__name__})") from None
