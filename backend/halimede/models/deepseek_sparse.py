"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, where a token attends only to those that a small indexer scores highest.

In GLM-5, most layers take the choice of the layer before.
"""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, Linear, Norm
from halimede.models.config import ModelConfig
from halimede.models.deepseek import Bottleneck, DeepseekV3, DeepseekV3Config, Indexer, LatentAttention
from halimede.models.rope import reorder_heads, unpaired_order


class DeepseekV32Config(DeepseekV3Config):
    nullable: ClassVar[tuple[str, ...]] = ()

    index_n_heads: PositiveInt = 64
    index_head_dim: PositiveInt = 128
    index_topk: PositiveInt = 2048
    indexer_rope_interleave: bool = False

    @model_validator(mode="after")
    def _check_indexer(self) -> "DeepseekV32Config":
        if self.index_head_dim < self.qk_rope_head_dim or not self.has_indexer(0):
            raise ValueError("the first layer needs an indexer, and index_head_dim at least qk_rope_head_dim")
        return self

    def has_indexer(self, layer: int) -> bool:
        return True

    @property
    def stage_starts(self) -> list[int]:
        return list(filter(self.has_indexer, range(self.num_hidden_layers)))


class GlmMoeDsaConfig(DeepseekV32Config):
    rms_norm_eps: PositiveFloat = 1e-5
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    index_n_heads: PositiveInt = 32
    indexer_rope_interleave: bool = True
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: str | tuple[Literal["full", "shared"], ...] = ()  # as text, F and S
    index_topk_freq: PositiveInt = 1
    index_skip_topk_offset: NonNegativeInt = 2

    def has_indexer(self, layer: int) -> bool:
        if listed := self.indexer_types or self.index_topk_pattern:
            return layer >= len(listed) or listed[layer] in ("full", "F")
        skipped = max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq
        return layer >= self.num_hidden_layers or not skipped


class DeepseekV32(DeepseekV3):
    config_class: ClassVar[type[ModelConfig]] = DeepseekV32Config
    config: DeepseekV32Config

    def load_mixer(self, block: str, index: int) -> LatentAttention:
        s, attention, prefix = self.config, super().load_mixer(block, index), block + "self_attn.indexer."
        if self.checkpoint.max_model_len <= s.index_topk:  # every token is seen
            self.weights.skip(prefix)
            return attention
        indexer = self._load_indexer(prefix) if s.has_indexer(index) else None
        if indexer:
            self.side_caches[f"layer {index}'s indexer"] = indexer.core
        return replace(attention, core=replace(attention.core, top_k=s.index_topk), indexer=indexer)

    def _load_indexer(self, prefix: str) -> Indexer:
        """Factors on all of a token's scores are left out, since they change no choice."""
        s, heads, dim = self.config, self.config.index_n_heads, self.config.index_head_dim
        order = unpaired_order(dim, s.qk_rope_head_dim) if s.indexer_rope_interleave else list(range(dim))

        def projection(name: str, outputs: int, inputs: int = 0) -> Linear:
            return self.read_column_parallel([(prefix + name, outputs, range(outputs))], False, inputs)

        weight, bias = (
            self.kernels.constant(self.weights.read(f"{prefix}k_norm.{part}", (dim,))[order])
            for part in ("weight", "bias")
        )
        return Indexer(
            self.matrices.load(reorder_heads(projection("wq_b", heads * dim, s.q_lora_rank or 0), heads, order)),
            Bottleneck(self.matrices.load(reorder_heads(projection("wk", dim), 1, order)), Norm(weight, 1e-6, bias)),
            self.matrices.load(projection("weights_proj", heads)),
            self.kernels.add_attention(Attention(heads, 1, dim, 1.0, latent=dim, top_k=s.index_topk)),
        )


class GlmMoeDsa(DeepseekV32):
    config_class = GlmMoeDsaConfig
