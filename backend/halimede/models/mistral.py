"""Mistral is Llama with a sliding window. Mixtral adds experts, and Ministral 3 scales queries by their position."""

from functools import cached_property

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from halimede.kernels.layers import Attention
from halimede.models.config import WindowConfig
from halimede.models.layers import MoE
from halimede.models.llama import Llama
from halimede.models.moe import MIXTRAL_NAMES, MoEConfig, load_moe
from halimede.protocol.errors import LoadError


class MistralConfig(WindowConfig):
    num_key_value_heads: PositiveInt = 8
    sliding_window: int | None = 4096


class Mistral(Llama):
    config_class = MistralConfig


class Ministral3Config(WindowConfig):
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    rms_norm_eps: PositiveFloat = 1e-5


class Ministral3(Llama):
    config_class = Ministral3Config

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core = super().describe_attention(prefix, index)
        core.gains = self._gains
        return core

    @cached_property
    def _gains(self) -> torch.Tensor:
        beta, period = map(self.rope_settings.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
        if not isinstance(beta, int | float) or not isinstance(period, int) or period < 1:
            raise LoadError("config.json: RoPE needs llama_4_scaling_beta and original_max_position_embeddings")
        return self.kernels.constant(1 + beta * torch.log1p(torch.arange(self.checkpoint.max_model_len) // period))


class MixtralConfig(MoEConfig, WindowConfig):
    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")
    norm_topk_prob: bool = True


class Mixtral(Llama):
    config_class = MixtralConfig
    config: MixtralConfig

    def load_mlp(self, block: str, index: int) -> MoE:
        if block + "mlp.gate.weight" in self.weights:
            return load_moe(self, self.config, block + "mlp.")
        return load_moe(self, self.config, block + "block_sparse_moe.", MIXTRAL_NAMES)
