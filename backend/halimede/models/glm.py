"""GLM-4 rotates half of each head, in adjacent pairs. The 0414 models also normalise each branch's output.

GLM-4.5 rotates as Llama does, and has DeepSeek-V3's experts and prediction head.
"""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from halimede.kernels.layers import Attention, Linear
from halimede.models.config import ModelConfig
from halimede.models.decoder import MtpNames
from halimede.models.layers import Block, FeedForward, SandwichBlock
from halimede.models.llama import Llama
from halimede.models.moe import GroupedMoEConfig, load_grouped_moe
from halimede.models.mtp import layer_after_the_last
from halimede.models.rope import unpaired


class GlmConfig(ModelConfig):
    num_key_value_heads: PositiveInt = 2
    head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1.5625e-7
    partial_rotary_factor: PositiveFloat = 0.5
    attention_bias: bool = True


class Glm(Llama):
    up_names = ("gate_up_proj",)
    config_class = GlmConfig

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return self.config.attention_bias, False

    def read_qkv(self, prefix: str, biased: bool) -> Linear:
        rotated = len(self.heads) + len(self.kv_heads)
        return unpaired(super().read_qkv(prefix, biased), rotated, self.config.head_dim, self.rotated_dims)


class Glm4(Glm):
    def load_block(self, prefix: str, index: int) -> Block:
        return SandwichBlock(
            **vars(super().load_block(prefix, index)),
            after_attention=self.load_norm(prefix + "post_self_attn_layernorm"),
            after_mlp=self.load_norm(prefix + "post_mlp_layernorm"),
        )


class Glm4MoeConfig(GroupedMoEConfig):
    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-5
    partial_rotary_factor: PositiveFloat = 0.5
    num_experts_per_tok: PositiveInt = 8
    first_k_dense_replace: NonNegativeInt = 1
    norm_topk_prob: bool = True
    use_qk_norm: bool = False


class Glm4Moe(Llama):
    config_class = Glm4MoeConfig
    config: Glm4MoeConfig

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return self.config.attention_bias, False

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core = super().describe_attention(prefix, index)
        return self.with_head_norms(core, prefix) if self.config.use_qk_norm else core

    def load_mlp(self, block: str, index: int) -> FeedForward:
        return load_grouped_moe(self, self.config, block + "mlp.", index)

    @property
    def mtp_names(self) -> MtpNames | None:
        return layer_after_the_last(self)
