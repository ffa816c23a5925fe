"""Chooses the reader for a checkpoint."""

import json
from functools import partial

import torch

from halimede.config.caches import fingerprint
from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import AT_LOAD, EngineConfig
from halimede.config.quantization import check_quantization
from halimede.models.weights import at_load
from halimede.models.weights.base import Weights
from halimede.models.weights.dummy import RandomWeights, named_dtype, quantize_repeating
from halimede.models.weights.files import weight_files
from halimede.models.weights.safetensors import CheckpointWeights

_DUMMY_METHODS = {"fp8": "fp8", "awq": "awq", "gptq": "awq"}


def open_weights(config: EngineConfig, checkpoint: Checkpoint) -> Weights:
    stored, weights = check_quantization(config, checkpoint), None
    method: str | None = config.quantization if config.quantization in AT_LOAD and not stored else None
    if config.load_format == "dummy" and not checkpoint.update:
        weights = RandomWeights(checkpoint.path, named_dtype(checkpoint))
        method = method if stored is None else _DUMMY_METHODS.get(stored.method, "int4")
    elif stored and stored.method == "gguf":
        from halimede.models.weights.gguf import GgufWeights

        return GgufWeights(checkpoint)
    found: Weights = weights or CheckpointWeights(checkpoint.weights_path, stored)
    if checkpoint.update:
        found.dtype = getattr(torch, checkpoint.update.dtype)
    if method:
        dtype = found.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        layers = checkpoint.text_config.get("num_hidden_layers") or checkpoint.text_config.get("n_layer") or 1
        says_tied = any(each.get("tie_word_embeddings") for each in (checkpoint.config, checkpoint.text_config))
        found.quantize = partial(at_load.quantize, method, dtype, layers, says_tied or "lm_head.weight" not in found)
        found.least_unit = {"int4": 256, "awq": 128}.get(method, found.least_unit)
        if weights:
            found.quantize = partial(quantize_repeating, found.quantize)
    return found


def describe_source(config: EngineConfig, checkpoint: Checkpoint) -> str:
    """All that the values of a checkpoint's weights depend on."""
    files = [fingerprint(file) for file in weight_files(checkpoint.path)]
    return json.dumps(
        [files, checkpoint.config, config.dtype, config.quantization, bool(checkpoint.pooling), torch.__version__]
    )


def least_packed_bytes(config: EngineConfig, checkpoint: Checkpoint) -> int:
    """An estimate on the low side: 16 bits are held in 12, or in under 5 if they are quantized at load."""
    stored = sum(file.stat().st_size for file in weight_files(checkpoint.path))
    return int(stored * (0.25 if config.quantization in AT_LOAD else 0.7))
