"""GLM-4 rotates half of each head, in adjacent pairs. The 0414 models also normalise each branch's output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt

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
        qkv, dims = super().read_qkv(prefix, biased), self.rotated_dims
        rows = torch.arange(len(qkv.weight)).view(-1, self.config.head_dim)
        rotated = rows[: len(self.heads) + len(self.kv_heads), :dims]
        rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], dim=1))
        return Linear(qkv.weight[rows.flatten()], None if qkv.bias is None else qkv.bias[rows.flatten()])

    def gate_and_up(self, prefix: str, size: int, part: range) -> list[tuple[str, int, range]]:
        return [(prefix + "gate_up_proj", 2 * size, range(at + part.start, at + part.stop)) for at in (0, size)]


@dataclass
class SandwichBlock(Block):
    after_attention: Norm
    after_mlp: Norm

    def __call__(
        self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None, reduce: Callable[[Rows], Rows]
    ) -> tuple[Rows, Rows]:
        x, residual = k.add_norm(x, residual, self.attention_norm)
        x = k.add_norm(reduce(self.attention(k, x, angles)), None, self.after_attention)[0]
        x, residual = k.add_norm(x, residual, self.mlp_norm)
        return k.add_norm(reduce(self.mlp(k, x)), None, self.after_mlp)[0], residual


class Glm4(Glm):
    def load_block(self, prefix: str, index: int) -> Block:
        return SandwichBlock(
            **vars(super().load_block(prefix, index)),
            after_attention=self.load_norm(prefix + "post_self_attn_layernorm"),
            after_mlp=self.load_norm(prefix + "post_mlp_layernorm"),
        )
