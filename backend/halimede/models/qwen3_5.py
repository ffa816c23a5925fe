"""Qwen3.5 and Qwen3-Next: three layers of gated delta net to each of gated attention, with or without experts."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, DeltaRule, DeltaShape, Linear, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.config import ModelConfig
from halimede.models.decoder import MtpNames
from halimede.models.layers import FeedForward, Mixer
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig, load_moe
from halimede.models.sharding import head_shares, scaled

Parts = list[tuple[str, int, range]]


class Qwen3_5Config(ModelConfig):
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    partial_rotary_factor: PositiveFloat = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...] = ()
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = Field(128, multiple_of=2)
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4

    @model_validator(mode="after")
    def _check_layers(self) -> "Qwen3_5Config":
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    def recurrent(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # the prediction head's
            return False
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval > 0

    @property
    def delta_shape(self) -> DeltaShape:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        return DeltaShape(*heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim)

    @property
    def most_ranks(self) -> int:
        return min(self.num_attention_heads, self.linear_num_value_heads)


@dataclass
class DeltaNet:
    inputs: Matrix
    core: DeltaRule
    out: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        return ops.delta_rule(ops.linear(x, self.inputs), self.core)


class Qwen3_5(Llama):
    config_class: ClassVar[type[ModelConfig]] = Qwen3_5Config
    norm_offset = 1.0

    def load_mixer(self, block: str, index: int) -> Mixer:
        if self.config.recurrent(index):
            return self.load_delta_net(block + "linear_attn.")
        attention = self.load_attention(prefix := block + "self_attn.", index)
        gate = self.read_column_parallel(self._query_halves(prefix, 1), self.config.attention_bias)
        attention.gate = self.matrices.load(gate)
        return attention

    def describe_attention(self, prefix: str, index: int) -> Attention:
        return self.with_head_norms(super().describe_attention(prefix, index), prefix)

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        kv = self.config.num_key_value_heads * self.config.head_dim, self.head_columns(self.kv_heads)
        parts = [*self._query_halves(prefix, 0), (prefix + "k_proj", *kv), (prefix + "v_proj", *kv)]
        return self.read_column_parallel(parts, biased)

    def load_delta_net(self, prefix: str) -> DeltaNet:
        k, read, s = self.kernels, self.weights.read, self.config.delta_shape
        values, keys = head_shares(self.parallel, s.value_heads, s.key_heads)
        shape = s._replace(key_heads=len(keys), value_heads=len(values))
        conv = read(prefix + "conv1d.weight", (s.key_heads * s.channels, 1, s.taps))
        taps = [conv[part.start : part.stop].view(len(keys), -1, s.taps) for part in _qkv_columns(s, keys, values)]
        core = DeltaRule(
            shape,
            k.constant(torch.cat(taps, dim=1).transpose(1, 2)),
            k.constant(read(prefix + "A_log", (s.value_heads,), values).float().exp()),
            k.constant(read(prefix + "dt_bias", (s.value_heads,), values)),
            Norm(k.constant(read(prefix + "norm.weight", (s.value_dim,))), self.config.rms_norm_eps),
            k.layout.place_state(shape),
        )
        inputs = self.matrices.load(self.read_column_parallel(self.delta_inputs(prefix, s, keys, values), False))
        out = self.load_row_parallel(
            prefix + "out_proj", s.value_heads * s.value_dim, scaled(values, s.value_dim), False
        )
        return DeltaNet(inputs, core, out)

    def delta_inputs(self, prefix: str, s: DeltaShape, keys: range, values: range) -> Parts:
        """q, k, v, z, b and a, for these heads."""
        return [
            *((prefix + "in_proj_qkv", s.key_heads * s.channels, part) for part in _qkv_columns(s, keys, values)),
            (prefix + "in_proj_z", s.value_heads * s.value_dim, scaled(values, s.value_dim)),
            *((prefix + name, s.value_heads, values) for name in ("in_proj_b", "in_proj_a")),
        ]

    @property
    def mtp_names(self) -> MtpNames | None:
        names = "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return MtpNames(*("mtp." + name for name in names)) if "mtp.fc.weight" in self.weights else None

    def _query_halves(self, prefix: str, half: int) -> Parts:
        """q_proj has each head's query, and then its gate."""
        dim, size = self.config.head_dim, 2 * self.config.num_attention_heads * self.config.head_dim
        return [(prefix + "q_proj", size, scaled(range(2 * h + half, 2 * h + half + 1), dim)) for h in self.heads]


class Qwen3_5MoeConfig(MoEConfig, Qwen3_5Config):
    num_key_value_heads: PositiveInt = 2
    intermediate_size: PositiveInt = 5632  # only Qwen3-Next may have dense layers
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: PositiveInt = 512
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig
    config: Qwen3_5MoeConfig

    def load_mlp(self, block: str, index: int) -> FeedForward:
        s, prefix = self.config, block + "mlp."
        if index in s.mlp_only_layers or (index + 1) % s.decoder_sparse_step:
            return super().load_mlp(block, index)
        moe = load_moe(self, s, prefix)
        moe.shared = self.load_dense(prefix + "shared_expert.", s.shared_expert_intermediate_size)
        gate = self.read_column_parallel([(prefix + "shared_expert_gate", 1, range(1))], False)
        moe.shared_gate = self.matrices.load(gate)
        return moe


class Qwen3Next(Qwen3_5Moe):
    def delta_inputs(self, prefix: str, s: DeltaShape, keys: range, values: range) -> Parts:
        """Its two matrices go key head by key head."""
        parts: Parts = []
        for name, sizes in (
            ("in_proj_qkvz", [s.key_dim] * 2 + [s.group * s.value_dim] * 2),
            ("in_proj_ba", [s.group] * 2),
        ):
            for index, size in enumerate(sizes):
                for head in keys:
                    at, own = head * sum(sizes) + sum(sizes[:index]), range(size)
                    if name == "in_proj_ba" or index >= 2:  # a rank may have only some of a key head's values
                        first = max(values.start - head * s.group, 0)
                        own = scaled(range(first, first + len(values) // len(keys)), size // s.group)
                    parts.append((prefix + name, s.key_heads * sum(sizes), range(at + own.start, at + own.stop)))
        return parts


def _qkv_columns(s: DeltaShape, keys: range, values: range) -> list[range]:
    width = s.key_heads * s.key_dim
    return [scaled(keys, s.key_dim), scaled(keys, s.key_dim, width), scaled(values, s.value_dim, 2 * width)]
