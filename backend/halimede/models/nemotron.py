"""Nemotron-H: mostly Mamba-2, some attention with no positions, and plain MLPs or experts with a squared ReLU.

Its checkpoints count each of those as a layer. Here a layer is a mixer, with the MLP that follows it, if one does.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from halimede.config.checkpoint import Checkpoint
from halimede.kernels.backend import Kernels
from halimede.kernels.layers import Rope
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.layers import MLP, Block, FeedForward, MixerBlock, MoE
from halimede.models.llama import Llama
from halimede.models.mamba import MambaConfig, has_free_steps, load_mamba
from halimede.models.moe import GroupedMoEConfig, MoENames, group_experts, load_moe
from halimede.models.weights.base import Weights
from halimede.parallel.state import ParallelState

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}
_LAYER = "[M*][E-]?"


def _pattern(config: dict[str, Any]) -> str:
    kinds = config.get("layers_block_type") or config.get("layer_types")
    if isinstance(kinds, list):
        return "".join(_LETTERS.get(str(kind), "?") for kind in kinds)
    return str(config.get("hybrid_override_pattern"))


class NemotronHConfig(GroupedMoEConfig, MambaConfig):
    layers: tuple[str, ...]
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    hidden_act: str = Field("relu2", validation_alias="mlp_hidden_act")
    mamba_hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="layer_norm_epsilon")
    use_bias: bool = False
    num_experts: PositiveInt = Field(8, validation_alias="n_routed_experts")
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt = 0
    norm_topk_prob: bool = True

    @model_validator(mode="before")
    @classmethod
    def _pair_up(cls, given: dict[str, Any]) -> dict[str, Any]:
        layers = re.findall(_LAYER, _pattern(given))
        return given | {"layers": layers, "num_hidden_layers": len(layers)}

    def recurrent(self, layer: int) -> bool:
        return self.layers[layer][0] == "M"


@dataclass(kw_only=True)
class LatentMoE(MoE):
    """Its experts work on a narrower projection. The way back is linear, so each rank takes its own part through it."""

    narrow: Matrix
    widen: Matrix

    def routed(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(ops.experts(ops.linear(x, self.narrow), ops.linear(x, self.router), self.experts), self.widen)


class NemotronH(Llama):
    config_class = NemotronHConfig
    config: NemotronHConfig
    ships_code = True

    def __init__(self, checkpoint: Checkpoint, weights: Weights, kernels: Kernels, parallel: ParallelState) -> None:
        super().__init__(checkpoint, weights, kernels, parallel)
        root = "model." if "model.norm_f.weight" in weights else "backbone."
        self.embedding_name, self.layer_prefix = root + "embeddings.weight", root + "layers"
        self.final_norm_name = root + "norm_f"

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return bool(re.fullmatch(f"({_LAYER})+", _pattern(config))) and has_free_steps(config)

    def layer_prefixes(self, index: int) -> list[str]:
        first = sum(map(len, self.config.layers[:index]))
        return [f"{self.layer_prefix}.{first + part}." for part in range(len(self.config.layers[index]))]

    def load_ropes(self) -> list[Rope | None]:
        return [None]

    def attention_biases(self, prefix: str) -> tuple[bool, bool]:
        return False, False

    def load_block(self, prefix: str, index: int) -> Block:
        s, own, (_, *rest) = self.config, prefix + "mixer.", self.layer_prefixes(index)
        norm = self.load_norm(prefix + "norm")
        mixer = load_mamba(self, s, own, s.use_bias) if s.recurrent(index) else self.load_attention(own, index)
        if not rest:
            return MixerBlock(norm, mixer)
        own, sparse = rest[0] + "mixer.", s.layers[index][1] == "E"
        mlp = self._load_experts(own) if sparse else self.load_dense(own, s.intermediate_size)
        return Block(norm, mixer, self.load_norm(rest[0] + "norm"), mlp)

    def load_dense(self, prefix: str, size: int) -> MLP:
        return self.load_projections(
            [prefix + "up_proj"], prefix + "down_proj", size, self.config.mlp_bias, gated=False
        )

    def _load_experts(self, prefix: str) -> FeedForward:
        s, width = self.config, self.config.moe_latent_size
        moe = load_moe(self, s, prefix, MoENames(ups=("up_proj",), stacked_up="experts.up_proj"), width)
        group_experts(self, s, prefix, moe.experts)
        moe.shared = self.load_dense(prefix + "shared_experts.", s.moe_shared_expert_intermediate_size)
        if not width:
            return moe
        narrow = self.read_column_parallel([(prefix + "fc1_latent_proj", width, range(width))], s.mlp_bias)
        widen = self.load_row_parallel(prefix + "fc2_latent_proj", width, range(width), s.mlp_bias)
        return LatentMoE(**vars(moe), narrow=self.matrices.load(narrow), widen=widen)
