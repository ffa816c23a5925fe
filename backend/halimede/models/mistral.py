"""Mistral is Llama with a sliding window. Mixtral adds experts."""

from pydantic import Field, PositiveFloat, PositiveInt

from halimede.models.experts import ExpertShape, load_mixture
from halimede.models.layers import Mixture
from halimede.models.llama import Llama
from halimede.models.shape import WindowShape


class MistralShape(WindowShape):
    num_key_value_heads: PositiveInt = 8
    sliding_window: int | None = 4096


class Mistral(Llama):
    shape_type = MistralShape


class MixtralShape(ExpertShape, WindowShape):
    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6
    moe_intermediate_size: PositiveInt = Field(validation_alias="intermediate_size")
    norm_topk_prob: bool = True


class Mixtral(Llama):
    shape_type = MixtralShape
    shape: MixtralShape

    def load_mlp(self, block: str, index: int) -> Mixture:
        if block + "mlp.gate.weight" in self.weights:
            return load_mixture(self, self.shape, block + "mlp.")
        return load_mixture(self, self.shape, block + "block_sparse_moe.", ("w1", "w3", "w2"))
