"""What each matrix's format and size would be, from config.json or a GGUF header alone."""

import fnmatch
import re
from typing import Any

import gguf
import regex
import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.quantization import Quantization, quantization_settings, stored_quantization
from halimede.kernels.weights.formats import dtype_name
from halimede.models.weights.adapter import module_of, unwrapped
from halimede.models.weights.at_load import SMALL, TABLES
from halimede.models.weights.base import Weights
from halimede.models.weights.files import FLOATS
from halimede.models.weights.gguf import GgufWeights

_BITS = {"int4": 4.9, "int8": 8.5, "fp8": 8.0, "mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5}  # with their scales
_GGUF_BITS_ON_A_GPU = {"Q2": 6, "Q3": 6, "Q4": 5, "Q5": 7, "Q6": 8, "Q8": 9, "IQ": 10, "MX": 5}
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_ROOTS = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")


class StoredFormats:
    """Gives a matrix's format by its name, and the bits that each weight takes in memory. They are an estimate."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, weights: Weights, dtype: torch.dtype, on_cpu: bool
    ) -> None:
        self._weights, self._at_load, self._stored = weights, config.quantization, stored_quantization(checkpoint)
        self._settings, self._on_cpu = quantization_settings(checkpoint), on_cpu
        self._floats = (
            dtype_name(dtype),
            12 if on_cpu and dtype == torch.bfloat16 else 8 * dtype.itemsize,
        )
        self._packed_experts = "fp4" in (checkpoint.config.get("expert_dtype"), self._settings.get("expert_dtype"))
        listed = self._settings.get("quantized_layers") or {}
        self._listed = {_any_expert(unwrapped(name)): about for name, about in listed.items()}
        self._excluded = [str(each) for key in _EXCLUSIONS for each in self._settings.get(key) or ()]

    def __call__(self, name: str) -> tuple[str, float]:
        if isinstance(self._weights, GgufWeights):
            kind = str(self._weights.expect(name, None).dtype)
            count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
            bits = 8 * size / count if self._on_cpu else _GGUF_BITS_ON_A_GPU.get(kind[:2], 6)
            return self._floats if kind in FLOATS else (kind, bits)
        module = module_of(name)
        if self._listed:
            about = self._listed.get(_any_expert(module))
            return _modelopt(about) if about else self._floats
        if SMALL.search(name) or "norm" in name or not name.endswith(("weight", "proj")):
            return self._floats
        if self._stored is None:
            return (self._at_load, _BITS[self._at_load]) if self._at_load else self._floats
        if self._packed_experts and ".experts." in name:
            return "mxfp4", _BITS["mxfp4"]
        return self._floats if TABLES.search(name) or self._is_excluded(module) else self._quantized(self._stored)

    def _quantized(self, stored: Quantization) -> tuple[str, float]:
        settings = self._settings
        if stored.method == "modelopt":
            return _modelopt(settings)
        if stored.method in _BITS:
            return stored.method, _BITS[stored.method]
        groups: list[dict[str, Any]] = list((settings.get("config_groups") or {}).values())
        about = (groups[0].get("weights") if groups else None) or {}
        bits, group = about.get("num_bits") or settings.get("bits") or 4, min(stored.spans, default=1 << 20)
        if about.get("type") == "float":
            kind = "fp8" if bits == 8 else "nvfp4" if group == 16 else "mxfp4"
            return kind, _BITS[kind]
        return f"int{bits}", bits + 16 / group

    def _is_excluded(self, module: str) -> bool:
        names = [root + module for root in _ROOTS]
        for each in self._excluded:
            if each.startswith("re:"):
                if any(regex.match(each[3:], name, timeout=1) for name in names):
                    return True
            elif "*" in each:
                if any(fnmatch.fnmatchcase(name, each + "*") for name in names):
                    return True
            elif f".{unwrapped(each)}." in f".{module}.":
                return True
        return False


def _modelopt(about: dict[str, Any]) -> tuple[str, float]:
    kind = next((name for name in ("nvfp4", "mxfp8") if name in str(about.get("quant_algo")).lower()), "fp8")
    return kind, _BITS[kind]


def _any_expert(module: str) -> str:
    """transformers has its own name for a block of them."""
    return re.sub(r"\.experts\..*", ".experts", module).replace(".block_sparse_moe.", ".mlp.")
