"""Loads a mixture of experts."""

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from halimede.kernels.formats import stack
from halimede.kernels.interface import Experts, Linear
from halimede.models.config import ModelConfig
from halimede.models.layers import MoE
from halimede.models.llama import Llama
from halimede.models.sharding import column_share


class MoEConfig(ModelConfig):
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool = False

    @model_validator(mode="after")
    def _check_experts(self) -> "MoEConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"num_experts_per_tok must not exceed the {self.num_experts} experts")
        return self

    @property
    def mlp_width(self) -> int:
        return self.num_experts_per_tok * self.moe_intermediate_size


def load_moe(
    model: Llama, s: MoEConfig, prefix: str, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> MoE:
    """Experts are stored one by one under `names`, or stacked, as transformers holds them in memory."""
    k, weights, experts = model.kernels, model.weights, prefix + "experts."
    count, size, hidden = s.num_experts, s.moe_intermediate_size, s.hidden_size
    if experts + "gate_up_proj" in weights:
        up, down = (experts + "gate_up_proj", (count, 2 * size, hidden)), (experts + "down_proj", (count, hidden, size))
        part = column_share(model.parallel, size, weights.cut_unit(*down, expert=0))
        halves = (part, range(size + part.start, size + part.stop))
        ups = [stack([weights.matrix(*up, half, expert=index) for half in halves]) for index in range(count)]
        downs = [weights.matrix(*down, inputs=part, expert=index) for index in range(count)]
    else:
        gates, values, outs = ([f"{experts}{index}.{name}.weight" for index in range(count)] for name in names)
        part = column_share(model.parallel, size, weights.cut_unit(outs[0], (hidden, size)))
        pairs = zip(gates, values, strict=True)
        ups = [stack([weights.matrix(name, (size, hidden), part) for name in pair]) for pair in pairs]
        downs = [weights.matrix(name, (hidden, size), inputs=part) for name in outs]
    return MoE(
        k.prepare(Linear(weights.matrix(prefix + "gate.weight", (count, hidden)))),
        Experts(
            k.prepare_experts([Linear(weight, activation=s.activation, gated=True) for weight in ups]),
            k.prepare_experts([Linear(weight) for weight in downs]),
            s.num_experts_per_tok,
            s.norm_topk_prob,
        ),
    )
