"""Loads a mixture of experts: a plain one, or DeepSeek's with groups and shared experts."""

from typing import Literal

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.kernels.layers import Linear
from halimede.kernels.moe import Experts
from halimede.kernels.weights.formats import stack
from halimede.models.config import ModelConfig
from halimede.models.layers import FeedForward, MoE
from halimede.models.llama import Llama
from halimede.models.sharding import column_share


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

    @property
    def mlp_width(self) -> int:
        return (self.num_experts_per_tok + self.n_shared_experts) * self.moe_intermediate_size


def load_grouped_moe(model: Llama, s: GroupedMoEConfig, prefix: str, index: int) -> FeedForward:
    if index < s.first_k_dense_replace:
        return model.load_dense(prefix, s.intermediate_size)
    moe = load_moe(model, s, prefix)
    moe.experts.groups, moe.experts.top_groups = s.n_group, s.topk_group
    if s.scoring_func == "sigmoid":
        bias = model.weights.read(prefix + "gate.e_score_correction_bias", (s.num_experts,))
        moe.experts.sigmoid, moe.experts.bias = True, model.kernels.constant(bias)
    if s.n_shared_experts:
        moe.shared = model.load_dense(prefix + "shared_experts.", s.n_shared_experts * s.moe_intermediate_size)
    return moe


def load_moe(
    model: Llama, s: MoEConfig, prefix: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> MoE:
    """Experts are stored one by one under `names`, or stacked, as transformers holds them in memory."""
    weights, experts = model.weights, prefix + "experts."
    count, size, hidden = s.num_experts, s.moe_intermediate_size, s.hidden_size
    if experts + "gate_up_proj" in weights:
        up, down = (experts + "gate_up_proj", (count, 2 * size, hidden)), (experts + "down_proj", (count, hidden, size))
        # One of the two is not square, and tells which way round both are stored.
        turned = any(
            shape[1] != shape[2] and weights.shape(name) == (count, *shape[:0:-1]) for name, shape in (up, down)
        )
        part = column_share(model.parallel, size, weights.cut_unit(*down, 0, turned))
        halves = (part, range(size + part.start, size + part.stop))
        ups = [stack([weights.matrix(*up, half, None, index, turned) for half in halves]) for index in range(count)]
        downs = [weights.matrix(*down, None, part, index, turned) for index in range(count)]
    else:
        gates, values, outs = ([f"{experts}{index}.{name}.weight" for index in range(count)] for name in names)
        part = column_share(model.parallel, size, weights.cut_unit(outs[0], (hidden, size)))
        pairs = zip(gates, values, strict=True)
        ups = [stack([weights.matrix(name, (size, hidden), part) for name in pair]) for pair in pairs]
        downs = [weights.matrix(name, (hidden, size), inputs=part) for name in outs]
    return MoE(
        model.matrices.load(Linear(weights.matrix(prefix + "gate.weight", (count, hidden)))),
        Experts(
            model.matrices.load_experts([Linear(weight, activation=s.activation, gated=True) for weight in ups]),
            model.matrices.load_experts([Linear(weight, scale=s.routed_scaling_factor) for weight in downs]),
            s.num_experts_per_tok,
            s.norm_topk_prob,
        ),
    )
