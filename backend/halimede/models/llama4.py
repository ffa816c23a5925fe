"""Llama 4: three layers that rotate and attend within chunks, to one with no positions that sees everything.

A token goes to one expert, whose input is scaled by the sigmoid of its logit, and to a shared one.
"""

from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, Linear, Norm, Rope
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.models.layers import Block, FeedForward, MoE
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig, MoENames, load_moe
from halimede.models.rope import unpaired


class Llama4Config(MoEConfig):
    nullable = ("attention_chunk_size",)

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 5e5
    num_experts_per_tok: PositiveInt = 1
    norm_topk_prob: Literal[True] = True
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")
    intermediate_size_mlp: PositiveInt = 16384
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: PositiveInt = 1
    no_rope_layers: tuple[bool, ...] = ()  # despite its name, true for those that rotate
    no_rope_layer_interval: PositiveInt = 4
    layer_types: tuple[Literal["full_attention", "chunked_attention"], ...] = ()
    attention_chunk_size: PositiveInt | None = 8192
    use_qk_norm: bool = True
    attn_temperature_tuning: int = 1
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1

    @model_validator(mode="after")
    def _check_layers(self) -> "Llama4Config":
        if any(0 < len(listed) < self.num_hidden_layers for listed in (self.no_rope_layers, self.layer_types)):
            raise ValueError("no_rope_layers and layer_types must have num_hidden_layers entries")
        return self

    def rotates(self, layer: int) -> bool:
        return self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval > 0

    def window(self, layer: int) -> int | None:
        chunked = self.layer_types[layer] == "chunked_attention" if self.layer_types else self.rotates(layer)
        return self.attention_chunk_size if chunked else None

    def is_sparse(self, layer: int) -> bool:
        return (
            (layer + 1) % self.interleave_moe_layer_step == 0 if self.moe_layers is None else layer in self.moe_layers
        )


class ScaledInputMoE(MoE):
    def routed(self, ops: Ops[Rows], x: Rows) -> Rows:
        logits = ops.linear(x, self.router)
        return ops.experts(ops.gate(x, ops.largest(logits)), logits, self.experts)


class Llama4(Llama):
    config_class = Llama4Config
    config: Llama4Config

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return config.get("num_experts_per_tok", 1) == 1

    def load_block(self, prefix: str, index: int) -> Block:
        block = super().load_block(prefix, index)
        block.rope = int(self.config.rotates(index))
        return block

    def load_ropes(self) -> list[Rope | None]:
        return [None, self.load_rope()]

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        dim = self.config.head_dim
        return unpaired(super().read_qkv(prefix, biased), len(self.heads) + len(self.kv_heads), dim, dim)

    def describe_attention(self, prefix: str, index: int) -> Attention:
        s, core = self.config, super().describe_attention(prefix, index)
        core.chunked = core.window is not None
        if s.rotates(index) and s.use_qk_norm:
            core.q_norm = core.k_norm = Norm(self.kernels.constant(torch.ones(s.head_dim)), s.rms_norm_eps)
        if not s.rotates(index) and s.attn_temperature_tuning:
            core.gains = self._gains
        return core

    def load_mlp(self, block: str, index: int) -> FeedForward:
        s, prefix = self.config, block + "feed_forward."
        if not s.is_sparse(index):
            return self.load_dense(prefix, s.intermediate_size_mlp)
        moe = load_moe(self, s, prefix, MoENames("router.weight"))
        return ScaledInputMoE(moe.router, moe.experts, self.load_dense(prefix + "shared_expert.", s.intermediate_size))

    @cached_property
    def _gains(self) -> torch.Tensor:
        periods = torch.arange(1, self.checkpoint.max_model_len + 1) // self.config.floor_scale
        return self.kernels.constant(1 + self.config.attn_scale * torch.log1p(periods))
