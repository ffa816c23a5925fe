"""MiniMax-M2: Mixtral with sigmoid routing, and norms on Q and K that span all their heads."""

from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, GroupNorm, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.layers import Mixer, MoE
from halimede.models.mistral import Mixtral, MixtralConfig
from halimede.models.sharding import head_shares
from halimede.parallel.state import ParallelState


class MiniMaxM2Config(MixtralConfig):
    head_dim: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 5e6
    rotary_dim: PositiveInt = 0

    @model_validator(mode="after")
    def _rotated(self) -> "MiniMaxM2Config":
        if self.rotary_dim and "partial_rotary_factor" not in self.model_fields_set:
            self.partial_rotary_factor = self.rotary_dim / self.head_dim
        return self


@dataclass
class WholeNormAttention:
    q: Matrix
    q_norm: GroupNorm
    k: Matrix
    k_norm: GroupNorm
    v: Matrix
    core: Attention
    out: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        q, k = ops.group_norm(ops.linear(x, self.q), self.q_norm), ops.group_norm(ops.linear(x, self.k), self.k_norm)
        return ops.attention(ops.concat(q, ops.concat(k, ops.linear(x, self.v))), self.core, angles)


class MiniMaxM2(Mixtral):
    config_class = MiniMaxM2Config
    ships_code = True

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return all(config.get("attn_type_list") or ()) and not config.get("shared_intermediate_size")

    def load_mixer(self, block: str, index: int) -> Mixer:
        s, prefix, ranks = self.config, block + "self_attn.", self.parallel.tp_size
        q = s.num_attention_heads * s.head_dim, self.head_columns(self.heads)
        kv = s.num_key_value_heads * s.head_dim, self.head_columns(self.kv_heads)
        shares = [
            head_shares(ParallelState(rank, ranks), s.num_attention_heads, s.num_key_value_heads)
            for rank in range(ranks)
        ]
        copies = sum(kv_heads == self.kv_heads for _, kv_heads in shares)  # ranks that add the same keys' squares

        def projection(name: str, size: int, part: range) -> Matrix:
            return self.matrices.load(self.read_column_parallel([(prefix + name, size, part)], False))

        def norm(name: str, size: int, part: range, copies: int = 1) -> GroupNorm:
            weight = self.kernels.constant(self.weights.read(f"{prefix}{name}.weight", (size,), part))
            return GroupNorm(Norm(weight, s.rms_norm_eps), 1, size * copies, shared=1)

        return WholeNormAttention(
            projection("q_proj", *q),
            norm("q_norm", *q),
            projection("k_proj", *kv),
            norm("k_norm", *kv, copies),
            projection("v_proj", *kv),
            self.add_attention(self.describe_attention(prefix, index), prefix),
            self.load_row_parallel(prefix + "o_proj", *q, False),
        )

    def load_mlp(self, block: str, index: int) -> MoE:
        moe, prefix = (
            super().load_mlp(block, index),
            "mlp." if block + "mlp.gate.weight" in self.weights else "block_sparse_moe.",
        )
        bias = self.weights.read(f"{block}{prefix}e_score_correction_bias", (self.config.num_experts,))
        moe.experts.sigmoid, moe.experts.bias = True, self.kernels.constant(bias)
        return moe
