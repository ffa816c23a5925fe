"""Granite 4: Mamba-2 or attention in each layer, then an MLP with or without experts, under four scales."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Attention, Rope
from halimede.models.layers import MLP, FeedForward, Mixer
from halimede.models.llama import Llama
from halimede.models.mamba import MambaConfig, has_free_steps, load_mamba
from halimede.models.moe import MoEConfig, MoENames, load_moe

_PUBLISHED = MoENames("router.layer.weight", stacked_up="input_linear.weight", stacked_down="output_linear.weight")


class GraniteHybridConfig(MambaConfig):
    layer_types: tuple[Literal["mamba", "linear_attention", "attention", "full_attention"], ...]
    n_groups: PositiveInt = Field(1, validation_alias="mamba_n_groups")
    ssm_state_size: PositiveInt = Field(256, multiple_of=2, validation_alias="mamba_d_state")
    mamba_proj_bias: bool = False
    position_embedding_type: str = "nope"
    num_local_experts: NonNegativeInt = 8
    shared_intermediate_size: PositiveInt = 1024
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _check_layers(self) -> "GraniteHybridConfig":
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    def recurrent(self, layer: int) -> bool:
        return self.layer_types[layer] in ("mamba", "linear_attention")


class GraniteHybrid(Llama):
    config_class = GraniteHybridConfig
    config: GraniteHybridConfig

    @classmethod
    def follows(cls, config: dict[str, Any]) -> bool:
        return has_free_steps(config) and isinstance(config.get("mamba_d_head"), int)

    def load(self) -> None:
        s = self.config
        self.embedding_scale, self.branch_scale = s.embedding_multiplier, s.residual_multiplier
        self.logit_scale = 1 / s.logits_scaling
        super().load()

    def load_ropes(self) -> list[Rope | None]:
        return [self.load_rope() if self.config.position_embedding_type == "rope" else None]

    def load_mixer(self, block: str, index: int) -> Mixer:
        if self.config.recurrent(index):
            return load_mamba(self, self.config, block + "mamba.", self.config.mamba_proj_bias)
        return super().load_mixer(block, index)

    def describe_attention(self, prefix: str, index: int) -> Attention:
        core = super().describe_attention(prefix, index)
        core.scale = self.config.attention_multiplier
        return core

    def load_mlp(self, block: str, index: int) -> FeedForward:
        s, prefix = self.config, block + "block_sparse_moe."
        shared = self.load_dense(block + "shared_mlp.", s.shared_intermediate_size)
        if not s.num_local_experts:
            return shared
        sizes = {"moe_intermediate_size": s.intermediate_size, "num_experts": s.num_local_experts}
        names = MoENames("router.weight") if prefix + "router.weight" in self.weights else _PUBLISHED
        moe = load_moe(
            self, MoEConfig.read(self.checkpoint.text_config | sizes | {"norm_topk_prob": True}), prefix, names
        )
        moe.shared = shared
        return moe

    def load_dense(self, prefix: str, size: int) -> MLP:
        return self.load_projections([prefix + "input_linear"], prefix + "output_linear", size, biased=False)
