"""Mistral is Llama with a sliding window. Mixtral adds experts."""

from pydantic import Field, PositiveFloat, PositiveInt

from halimede.models.config import WindowConfig
from halimede.models.layers import MoE
from halimede.models.llama import Llama
from halimede.models.moe import MoEConfig, load_moe


class MistralConfig(WindowConfig):
    num_key_value_heads: PositiveInt = 8
    sliding_window: int | None = 4096


class Mistral(Llama):
    config_class = MistralConfig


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
        return load_moe(self, self.config, block + "block_sparse_moe.", ("w1", "w3", "w2"))
