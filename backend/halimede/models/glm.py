"""GLM-4 rotates half of each head, in adjacent pairs. The 0414 models also normalise each branch's output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt

from halimede.kernels.formats import LazyWeight
from halimede.kernels.interface import Kernels, Linear, Norm, Rows
from halimede.models.config import ModelConfig
from halimede.models.layers import Block
from halimede.models.llama import Llama


class GlmConfig(ModelConfig):
    num_key_value_heads: PositiveInt = 2
    head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1.5625e-7
    partial_rotary_factor: PositiveFloat = 0.5
    attention_bias: bool = True


class Glm(Llama):
    config_class = GlmConfig

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return self.config.attention_bias, False

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        """The kernels pair dimension i with i + half. Reordering Q and K alike leaves their products as they were."""
        qkv, dims, dim = super().read_qkv(prefix, biased), self.rotated_dims, self.config.head_dim
        head = torch.cat([torch.arange(0, dims, 2), torch.arange(1, dims, 2), torch.arange(dims, dim)])
        q, k = ((torch.arange(len(heads))[:, None] * dim + head).flatten() for heads in (self.heads, self.kv_heads))
        bias = None if qkv.bias is None else qkv.bias[torch.cat([q, len(q) + k, len(q) + len(k) + k.sort().values])]
        assert isinstance(qkv.weight, LazyWeight)
        return Linear(qkv.weight.reordered(q, k, slice(None)), bias)

    def gate_and_up(self, prefix: str, size: int, part: range) -> list[tuple[str, int, range]]:
        return [(prefix + "gate_up_proj", 2 * size, range(at + part.start, at + part.stop)) for at in (0, size)]


@dataclass
class SandwichBlock(Block):
    after_attention: Norm
    after_mlp: Norm

    def finish(self, k: Kernels, x: Rows, residual: Rows, reduce: Callable[[Rows], Rows]) -> tuple[Rows, Rows]:
        x = k.add_norm(reduce(k.linear(x, self.attention.out)), None, self.after_attention)[0]
        x, residual = k.add_norm(x, residual, self.mlp_norm)
        return k.add_norm(reduce(self.mlp(k, x)), None, self.after_mlp)[0], residual


class Glm4(Glm):
    def load_block(self, prefix: str, index: int) -> Block:
        return SandwichBlock(
            **vars(super().load_block(prefix, index)),
            after_attention=self.load_norm(prefix + "post_self_attn_layernorm"),
            after_mlp=self.load_norm(prefix + "post_mlp_layernorm"),
        )
