"""DeepSeek-V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and many small experts that are chosen by groups.

A token's keys and values are all projections of one latent, and only that is cached, with one rotated key. The
projections are absorbed: each head's query goes through the key's, and what it gathers through the value's.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, Linear, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.kernels.weights.formats import LazyWeight, Part, as_floats
from halimede.models.config import ModelConfig
from halimede.models.decoder import MtpNames
from halimede.models.layers import FeedForward
from halimede.models.llama import Llama
from halimede.models.moe import GroupedMoEConfig, load_grouped_moe
from halimede.models.mtp import layer_after_the_last
from halimede.models.rope import unpaired


class DeepseekConfig(GroupedMoEConfig):
    nullable: ClassVar[tuple[str, ...]] = ("q_lora_rank",)

    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True

    @model_validator(mode="after")
    def _one_latent(self) -> "DeepseekConfig":
        self.num_key_value_heads, self.head_dim = 1, self.qk_rope_head_dim
        return self


class DeepseekV2Config(DeepseekConfig):
    n_shared_experts: NonNegativeInt = 2
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"


class DeepseekV3Config(DeepseekConfig):
    num_experts_per_tok: PositiveInt = 8
    first_k_dense_replace: NonNegativeInt = 3
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5


class Glm4MoeLiteConfig(DeepseekConfig):
    rms_norm_eps: PositiveFloat = 1e-5
    num_experts_per_tok: PositiveInt = 4
    first_k_dense_replace: NonNegativeInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.8


@dataclass
class Bottleneck:
    down: Matrix
    norm: Norm

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.add_norm(ops.linear(x, self.down), None, self.norm)[0]


@dataclass
class Indexer:
    """Chooses the tokens that sparse attention sees. Every rank has all of it."""

    queries: Matrix
    key: Bottleneck
    weights: Matrix
    core: Attention

    def __call__(self, ops: Ops[Rows], x: Rows, query_latent: Rows, angles: Rows | None) -> None:
        qk = ops.concat(ops.linear(query_latent, self.queries), self.key(ops, x))
        ops.select_tokens(ops.store_kv(qk, self.core, angles), ops.linear(x, self.weights), self.core)


@dataclass
class LatentAttention:
    query_latent: Bottleneck | None
    q_rope: Matrix
    q_nope: Matrix
    absorbed_key: Matrix
    k_rope: Matrix
    latent: Bottleneck
    core: Attention
    absorbed_value: Matrix
    out: Matrix
    indexer: Indexer | None = None

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        heads, source = self.core.heads, self.query_latent(ops, x) if self.query_latent else x
        if self.indexer:
            self.indexer(ops, x, source, angles)
        q = ops.linear_heads(ops.linear(source, self.q_nope), self.absorbed_key, heads)
        q = ops.concat(ops.linear(source, self.q_rope), q, heads)
        key = ops.concat(ops.linear(x, self.k_rope), self.latent(ops, x))
        return ops.linear_heads(ops.attention(ops.concat(q, key), self.core, angles), self.absorbed_value, heads)


class DeepseekV3(Llama):
    config_class: ClassVar[type[ModelConfig]] = DeepseekV3Config
    config: DeepseekConfig
    ships_code = True

    def load_mixer(self, block: str, index: int) -> LatentAttention:
        s, prefix, heads = self.config, block + "self_attn.", self.heads
        nope, rope, value, rank = s.qk_nope_head_dim, s.qk_rope_head_dim, s.v_head_dim, s.kv_lora_rank

        def queries(first: int, count: int) -> Linear:
            name = prefix + ("q_b_proj" if s.q_lora_rank else "q_proj")
            starts = (h * (nope + rope) + first for h in heads)
            parts = [(name, s.num_attention_heads * (nope + rope), range(at, at + count)) for at in starts]
            return self.read_column_parallel(parts, False, s.q_lora_rank or 0)

        def expansions(first: int, count: int) -> list[LazyWeight]:
            shape, starts = (s.num_attention_heads * (nope + value), rank), (h * (nope + value) + first for h in heads)
            return [self.weights.matrix(prefix + "kv_b_proj.weight", shape, range(at, at + count)) for at in starts]

        def rotated(projection: Linear, count: int) -> Matrix:
            return self.matrices.load(unpaired(projection, count, rope, rope) if s.rope_interleave else projection)

        shared, columns = (prefix + "kv_a_proj_with_mqa", rank + rope), range(heads.start * value, heads.stop * value)
        return LatentAttention(
            self._load_bottleneck(prefix + "q_a_proj", s.q_lora_rank, s.q_lora_rank, prefix + "q_a_layernorm")
            if s.q_lora_rank
            else None,
            rotated(queries(nope, rope), len(heads)),
            self.matrices.load(queries(0, nope)),
            self.matrices.load_per_head([Linear(_transposed(weight)) for weight in expansions(0, nope)]),
            rotated(self.read_column_parallel([(*shared, range(rank, rank + rope))], s.attention_bias), 1),
            self._load_bottleneck(*shared, rank, prefix + "kv_a_layernorm"),
            self.add_attention(
                Attention(len(heads), 1, rope + rank, self._sharpness() * (nope + rope) ** -0.5, latent=rank), prefix
            ),
            self.matrices.load_per_head([Linear(weight) for weight in expansions(nope, value)]),
            self.load_row_parallel(prefix + "o_proj", s.num_attention_heads * value, columns, s.attention_bias),
        )

    def load_mlp(self, block: str, index: int) -> FeedForward:
        return load_grouped_moe(self, self.config, block + "mlp.", index)

    @property
    def mtp_names(self) -> MtpNames | None:
        return layer_after_the_last(self)

    def _load_bottleneck(self, name: str, outputs: int, size: int, norm: str) -> Bottleneck:
        down = self.read_column_parallel([(name, outputs, range(size))], self.config.attention_bias)
        return Bottleneck(self.matrices.load(down), replace(self.load_norm(norm, size), eps=1e-6))

    def _sharpness(self) -> float:
        """YaRN's factor on the scores."""
        rope = self.rope_settings
        strength = rope.get("mscale_all_dim", 0) if rope["rope_type"] != "default" else 0
        return (1 + 0.1 * strength * math.log(max(rope.get("factor", 1), 1))) ** 2


class DeepseekV2(DeepseekV3):
    config_class = DeepseekV2Config

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return not config.get("norm_topk_prob")  # which its own code and transformers' read differently


class Glm4MoeLite(DeepseekV3):
    config_class = Glm4MoeLiteConfig


def _transposed(weight: LazyWeight) -> LazyWeight:
    """As floats, since a quantized matrix's scales run along its inputs."""

    def load() -> list[Part]:
        return [as_floats(part).T for part in weight.load()]

    origins = tuple(origin._replace(flipped=True) for origin in weight.origins)
    return LazyWeight(weight.name, (weight.shape[1], weight.shape[0]), load, origins)
