"""Loads one rank's part of a native family onto our kernels."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import starmap

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.heads import head_settings
from halimede.config.lora import lora_limits
from halimede.kernels.memory import WeightMemory
from halimede.kernels.weights.lora import AdapterRoom
from halimede.models.cache import cache_groups
from halimede.models.decoder import Decoder
from halimede.models.draft_head import DraftHead
from halimede.models.llama import Llama
from halimede.models.registry import family
from halimede.models.weights.opening import describe_source, least_packed_bytes, open_weights
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import Capabilities
from halimede.runner.loading.platform import Platform, choose_platform
from halimede.runner.loading.pooled_layers import load_pooled_layers
from halimede.runner.memory.device import DeviceMemory
from halimede.runner.model import NO_TAPS, CompiledModel, Model, Rank, Taps, short_of_memory
from halimede.runner.step.batch import BatchLimits, BatchWriter
from halimede.runner.step.native import CompiledDecoder

# The head runs on this many rows at a time, since a row of logits is up to a megabyte.
_LOGIT_ROWS, _DEVICE_LOGIT_ROWS = 96, 256
BLOCK_SEQUENCES = 32  # that a head drafts blocks for at once, since all their logits are kept
_DEVICE_FREE_ROWS = 64  # an estimate: well below a GPU's ratio of FLOPs to bytes read


class NativeModel(Model):
    def __init__(
        self,
        decoder: Decoder,
        writer: BatchWriter,
        platform: Platform,
        rank: Rank,
        memory: dict[torch.device, DeviceMemory],
    ) -> None:
        self.decoder, self.writer, self.platform, self.rank, self.memory = decoder, writer, platform, rank, memory
        self.checkpoint, self.kernels, self.features = decoder.checkpoint, decoder.kernels, decoder.features
        self.weight_bytes, self.logit_rows = decoder.matrices.memory.bytes, len(writer.batch.logits_indices)
        self.capabilities, self.resumes = _capabilities(decoder, platform), decoder.causal
        self.adapted_layers = {}
        if self.checkpoint.pooling and rank.parallel.last:
            self.pooled_layers = load_pooled_layers(decoder, self.checkpoint.pooling)

    @property
    def block_bytes(self) -> dict[torch.device, int]:
        return {self.kernels.device: self.kernels.layout.block_bytes}

    def compile(self, blocks: int, taps: Taps = NO_TAPS, graphs: bool = True) -> CompiledModel:
        with short_of_memory("the KV cache", "lower gpu_memory_utilization, num_blocks or kv_cache_memory_bytes"):
            cache = self.kernels.layout.allocate(blocks)
        graphed = graphs and self.platform.graphed and self.decoder.causal
        return CompiledDecoder(self.decoder, self.writer, self.rank.communicator, cache, taps, graphed)

    def close(self) -> None:
        self.kernels.close()
        if self.features:
            self.features.close()


def load_native(
    config: EngineConfig,
    checkpoint: Checkpoint,
    rank: Rank,
    target: Model | None = None,
    head: type[DraftHead] | None = None,
    reused: WeightMemory | None = None,
) -> NativeModel:
    """A draft model has a `target`, whose threads it shares. It may be a `head` on that one's decoder."""
    decoder_class, weights = family(checkpoint), open_weights(config, checkpoint)
    replica = None if target else rank.communicator  # only some of the ranks have a draft
    platform = choose_platform(config, weights.dtype, rank.device_index, replica, decoder_class.causal)
    memory = {} if target or platform.device.type == "cpu" else {platform.device: DeviceMemory(platform.device)}
    writer = platform.writer(batch_limits(config, checkpoint, platform, bool(target), head))
    limits = None if target else lora_limits(config, checkpoint)
    adapters = AdapterRoom(limits.slots, limits.rank) if limits else None
    kernels = platform.kernels(writer.batch, adapters, beside=target.kernels if target else None)
    kernels.matrices.short_lived = checkpoint.update is not None
    if reused:
        kernels.matrices.memory.reuse(reused)
    with ExitStack() as on_failure:
        on_failure.callback(kernels.close)
        on_failure.callback(kernels.matrices.finish, complete=False)
        with short_of_memory("the weights", "raise tensor_parallel_size, or set quantization to int8 or int4"):
            parallel = replace(rank.parallel, whole_experts=config.enable_expert_parallel)
            decoder, sources = decoder_class(checkpoint, weights, kernels, parallel), [(config, checkpoint)]
            layouts = [parallel]
            if head:
                assert isinstance(target, NativeModel) and isinstance(decoder, Llama)
                decoder = head(target.decoder, decoder)
                sources.append((target.platform.config, target.checkpoint))  # it may pack some of those tables
                layouts.append(target.decoder.parallel)
            if all(settings.load_format != "dummy" and not own.update for settings, own in sources):
                source = f"{' '.join(starmap(describe_source, sources))} {layouts} {type(decoder)}"
                share = 0 if head else least_packed_bytes(config, checkpoint) // (parallel.tp_size * parallel.pp_size)
                kernels.matrices.keep_packed(source, share)
            decoder.load()
        model = NativeModel(decoder, writer, platform, rank, memory)
        decoder.check_all_read()
        kernels.matrices.finish(complete=True)
        on_failure.pop_all()
    return model


def batch_limits(
    config: EngineConfig,
    checkpoint: Checkpoint,
    platform: Platform,
    drafts: bool = False,
    head: type[DraftHead] | None = None,
) -> BatchLimits:
    own_class, budget, length = family(checkpoint), config.max_num_batched_tokens, checkpoint.max_model_len
    groups: tuple[CacheGroup, ...] = (CacheGroup.full(config.block_size, length),)
    if own_class.causal and not drafts:
        shape = own_class.config_class.read(checkpoint.text_config)
        groups = cache_groups(shape, config, length, platform.precision.cache.itemsize)
    overrun = own_class.whole_image_tokens(checkpoint) if own_class.causal else length  # of a chunk, past the budget
    logit_rows = _DEVICE_LOGIT_ROWS if platform.queued else _LOGIT_ROWS
    if (settings := head_settings(checkpoint)) and settings.block_tokens:
        overrun += settings.block_size * min(config.max_num_seqs, BLOCK_SEQUENCES)
    return BatchLimits(
        tokens=budget + overrun,
        sequences=min(budget, config.max_num_seqs),
        groups=groups,
        logit_rows=budget + overrun if checkpoint.pooling else logit_rows,
        rope_axes=1 if head else own_class.rope_axes,
        token_shift=head.token_shift if head else 0,
    )


def _capabilities(decoder: Decoder, platform: Platform) -> Capabilities:
    whole = decoder.ahead is not None
    can = Capabilities(0, image_tokens=decoder.image_tokens, whole_images=whole, groups=decoder.kernels.batch.groups)
    if pooling := decoder.checkpoint.pooling:  # only the last token's state can be had without running the others
        can = replace(
            can, chunking=decoder.causal, prefix_reuse=decoder.causal and pooling.of_last_token, speculation=False
        )
    if platform.queued:
        return replace(can, free_rows=_DEVICE_FREE_ROWS, depth=2)
    return replace(can, free_rows=2 * can.free_rows) if platform.precision.bfloat16_products else can
