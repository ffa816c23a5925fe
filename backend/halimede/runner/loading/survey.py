"""Goes through a model's load with no weights, to learn how it would run and how much memory it would take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.kernels.layers import Linear
from halimede.kernels.linear import Matrix, PackedWeights, Segment
from halimede.kernels.matrices import MatrixStore
from halimede.kernels.memory import WeightMemory
from halimede.kernels.reference.backend import ReferenceKernels
from halimede.kernels.weights.formats import LazyWeight
from halimede.models.decoder import Decoder
from halimede.models.registry import family, is_native
from halimede.models.weights.base import Weights
from halimede.models.weights.hollow import hollow_weights
from halimede.models.weights.opening import open_weights
from halimede.parallel.state import ParallelState
from halimede.protocol.cache import CacheGroup, blocks_needed
from halimede.runner.loading.native import batch_limits
from halimede.runner.loading.platform import Platform, choose_platform
from halimede.runner.loading.stored_formats import StoredFormats
from halimede.runner.step.batch import BatchWriter


@dataclass
class Survey:
    native: bool
    groups: tuple[CacheGroup, ...]
    block_bytes: int = 0
    unbatched: str | None = None  # why requests would run one at a time
    images: bool = False
    formats: Counter[str] = field(default_factory=Counter)  # weights, by the name of their format
    weight_bytes: int = 0

    def cache_bytes(self, tokens: int) -> int:
        """Of one sequence."""
        return blocks_needed(self.groups, tokens) * self.block_bytes

    def count(self, formats: StoredFormats, name: str, weights: int) -> None:
        kind, bits = formats(name)
        self.formats[kind] += weights
        self.weight_bytes += int(weights * bits / 8)


def survey(config: EngineConfig, checkpoint: Checkpoint) -> Survey:
    """Raises the LoadError that the load would, if the small files show it."""
    weights, native = hollow_weights(checkpoint), is_native(config, checkpoint)
    platform = choose_platform(config, weights.dtype, causal=not native or family(checkpoint).causal)
    formats = StoredFormats(config, checkpoint, weights, platform.precision.weights, platform.kind == "cpu")
    if not native:
        return _survey_transformers(config, checkpoint, platform, formats)
    return _walk(config, checkpoint, weights, platform, formats)[0]


def check_weights(config: EngineConfig, checkpoint: Checkpoint) -> None:
    """Raises the LoadError that a native family would for a name, shape or type. No matrix is read."""
    on_host = {"device": "cpu", "kernels": "reference", "attn": "default", "batch_invariant": False}
    config = config.model_copy(update=on_host | {"cpu_products": "float32"})
    weights = open_weights(config, checkpoint)
    platform = choose_platform(config, weights.dtype, causal=family(checkpoint).causal)
    formats = StoredFormats(config, checkpoint, weights, weights.dtype, False)
    decoder = _walk(config, checkpoint, weights, platform, formats)[1]
    if not checkpoint.pooling:  # whose last layers are read later
        decoder.check_all_read()


def _walk(
    config: EngineConfig, checkpoint: Checkpoint, weights: Weights, platform: Platform, formats: StoredFormats
) -> tuple[Survey, Decoder]:
    writer = BatchWriter(batch_limits(config, checkpoint, platform))
    found, kernels = Survey(True, writer.batch.groups), ReferenceKernels(writer.batch, platform.precision)
    kernels.matrices = _CountingStore(found, formats, platform.precision.weights)
    decoder = family(checkpoint)(checkpoint, weights, kernels, ParallelState())
    decoder.load()
    if decoder.features:
        decoder.features.close()
    found.images, found.block_bytes = decoder.features is not None, kernels.layout.block_bytes
    found.weight_bytes += kernels.matrices.memory.bytes
    return found, decoder


def _survey_transformers(
    config: EngineConfig, checkpoint: Checkpoint, platform: Platform, formats: StoredFormats
) -> Survey:
    from halimede.runner.transformers_backend.forward import Forward, check_forward  # these bring in transformers
    from halimede.runner.transformers_backend.own_cache import usual_token_bytes
    from halimede.runner.transformers_backend.paged import Unsuited, trace
    from halimede.runner.transformers_backend.sketch import sketch_module

    module, sizes = sketch_module(config, checkpoint)
    found, cache = (
        Survey(False, (CacheGroup.full(config.block_size, checkpoint.max_model_len),)),
        platform.precision.cache,
    )
    for name, size in sizes.items():
        found.count(formats, name, size)
    forward = Forward(module, torch.device("cpu"), checkpoint.vocab_size, torch.float32)
    with torch.no_grad():
        try:
            layers = trace(forward, check_forward(forward, checkpoint, platform.overflow))
            token_bytes = sum(2 * core.kv_heads * core.head_dim * cache.itemsize for core, _ in layers)
        except Unsuited as reason:
            found.unbatched, token_bytes = str(reason), usual_token_bytes(module, cache)
    found.block_bytes = token_bytes * config.block_size
    return found


class _CountingMemory(WeightMemory):
    def copy(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.take(values.shape, dtype or values.dtype)


class _CountingStore(MatrixStore):
    def __init__(self, found: Survey, formats: StoredFormats, dtype: torch.dtype) -> None:
        super().__init__([], _CountingMemory(torch.device("meta"), dtype), dtype)
        self._found, self._formats = found, formats

    def load_experts(self, experts: Sequence[Linear]) -> Matrix:
        first = cast(LazyWeight, experts[0].weight)
        for origin in first.origins:
            name = origin.name if len(first.origins) > 1 else first.name  # a tied head is stored as the embedding
            self._found.count(self._formats, name, len(experts) * len(origin.rows) * len(origin.columns))
        segment = Segment(cast(Any, None), PackedWeights("", {}, "", len(experts), *first.shape), 0, None)
        return Matrix([segment], experts[0].activation, experts[0].gated, 1, 0)
