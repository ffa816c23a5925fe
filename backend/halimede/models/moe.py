"""Loads a mixture of experts: a plain one, or DeepSeek's with groups and shared experts."""

from typing import Literal, NamedTuple

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Linear
from halimede.kernels.moe import Experts
from halimede.kernels.weights.formats import stack
from halimede.models.config import ModelConfig
from halimede.models.layers import FeedForward, MoE
from halimede.models.llama import Llama
from halimede.models.sharding import expert_shares, scaled


class MoEConfig(ModelConfig):
    num_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts")
    )
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0

    @model_validator(mode="after")
    def _check_experts(self) -> "MoEConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok must not exceed the {self.num_experts} experts")
        return self

    @property
    def mlp_width(self) -> int:
        return self.num_experts_per_tok * self.moe_intermediate_size


class GroupedMoEConfig(MoEConfig):
    n_shared_experts: NonNegativeInt = 1
    first_k_dense_replace: NonNegativeInt = 0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()  # where it is given, it wins
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1

    @model_validator(mode="after")
    def _check_groups(self) -> "GroupedMoEConfig":
        if self.topk_method == "greedy" or self.topk_group >= self.n_group:
            self.n_group = self.topk_group = 1
        size, rest = divmod(self.num_experts, self.n_group)
        if rest or self.num_experts_per_tok > self.topk_group * size or (self.n_group > 1 and size < 2):
            raise ValueError("n_group must cut the experts evenly, and topk_group groups hold num_experts_per_tok")
        if (self.scoring_func == "sigmoid") != (self.topk_method == "noaux_tc"):
            raise ValueError("scoring_func sigmoid and topk_method noaux_tc go only with each other")
        return self

    def is_dense(self, layer: int) -> bool:
        if layer < len(self.mlp_layer_types):
            return self.mlp_layer_types[layer] == "dense"
        return layer < self.first_k_dense_replace

    @property
    def mlp_width(self) -> int:
        return (self.num_experts_per_tok + self.n_shared_experts) * self.moe_intermediate_size


class MoENames(NamedTuple):
    """Of the tensors, after a prefix. Without a gate, the experts are plain MLPs."""

    router: str = "gate.weight"
    ups: tuple[str, ...] = ("gate_proj", "up_proj")  # these two are for experts that are stored one by one
    down: str = "down_proj"
    stacked_up: str = "experts.gate_up_proj"
    stacked_down: str = "experts.down_proj"


USUAL_NAMES, MIXTRAL_NAMES = MoENames(), MoENames(ups=("w1", "w3"), down="w2")


def load_grouped_moe(model: Llama, s: GroupedMoEConfig, prefix: str, index: int) -> FeedForward:
    if s.is_dense(index):
        return model.load_dense(prefix, s.intermediate_size)
    moe = load_moe(model, s, prefix)
    group_experts(model, s, prefix, moe.experts)
    if s.n_shared_experts:
        moe.shared = model.load_dense(prefix + "shared_experts.", s.n_shared_experts * s.moe_intermediate_size)
    return moe


def group_experts(model: Llama, s: GroupedMoEConfig, prefix: str, experts: Experts) -> None:
    experts.groups, experts.top_groups = s.n_group, s.topk_group
    if s.scoring_func == "sigmoid":
        bias = model.weights.read(prefix + "gate.e_score_correction_bias", (s.num_experts,))
        experts.sigmoid, experts.bias = True, model.kernels.constant(bias)


def load_moe(model: Llama, s: MoEConfig, prefix: str, names: MoENames = USUAL_NAMES, width: int = 0) -> MoE:
    """Experts are stored one by one, or stacked as transformers holds them. `width` is the hidden size if 0."""
    weights, count, size, hidden = model.weights, s.num_experts, s.moe_intermediate_size, width or s.hidden_size
    if prefix + names.stacked_up in weights:
        up = prefix + names.stacked_up, (count, len(names.ups) * size, hidden)
        down = prefix + names.stacked_down, (count, hidden, size)
        # With a gate, one of the two is not square, and tells which way round both are stored.
        turned = any(
            shape[1] != shape[2] and weights.shape(name) == (count, *shape[:0:-1]) for name, shape in (up, down)
        )
        own, part = expert_shares(model.parallel, count, size, weights.cut_unit(*down, 0, turned))
        halves = [scaled(part, 1, first) for first in range(0, up[1][1], size)]
        ups = [stack([weights.matrix(*up, half, None, index, turned) for half in halves]) for index in own]
        downs = [weights.matrix(*down, None, part, index, turned) for index in own]
    else:
        unit = weights.cut_unit(f"{prefix}experts.0.{names.down}.weight", (hidden, size))
        own, part = expert_shares(model.parallel, count, size, unit)
        experts = [f"{prefix}experts.{index}." for index in own]
        weights.skip(*(f"{prefix}experts.{index}." for index in range(count) if index not in own))
        ups = [
            stack([weights.matrix(f"{e}{name}.weight", (size, hidden), part) for name in names.ups]) for e in experts
        ]
        downs = [weights.matrix(f"{expert}{names.down}.weight", (hidden, size), inputs=part) for expert in experts]
    gated, scale = len(names.ups) == 2, s.routed_scaling_factor * model.branch_scale
    return MoE(
        model.matrices.load(Linear(weights.matrix(prefix + names.router, (count, s.hidden_size)))),
        Experts(
            model.matrices.load_experts([Linear(weight, activation=s.activation, gated=gated) for weight in ups]),
            model.matrices.load_experts([Linear(weight, scale=scale) for weight in downs]),
            s.num_experts_per_tok,
            s.norm_topk_prob,
            first=own.start,
            elsewhere=count - len(own),
        ),
    )
