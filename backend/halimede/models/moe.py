"""Loads a mixture of experts."""

import torch
from pydantic import AliasChoices, Field, PositiveInt, model_validator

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
    k, read = model.kernels, model.weights.read
    count, size, hidden = s.num_experts, s.moe_intermediate_size, s.hidden_size
    part, experts = column_share(model.parallel, size), prefix + "experts."
    if experts + "gate_up_proj" in model.weights:
        halves = (part, range(size + part.start, size + part.stop))
        stacks = [read(experts + "gate_up_proj", (count, 2 * size, hidden), range(count), half) for half in halves]
        ups = list(torch.cat(stacks, dim=1))
        downs = list(read(experts + "down_proj", (count, hidden, size), range(count), range(hidden), part))
    else:
        gate, up, down = ([f"{experts}{index}.{name}.weight" for index in range(count)] for name in names)
        ups = [torch.cat([read(name, (size, hidden), part) for name in pair]) for pair in zip(gate, up, strict=True)]
        downs = [read(name, (hidden, size), range(hidden), part) for name in down]
    return MoE(
        k.prepare(Linear(read(prefix + "gate.weight", (count, hidden)))),
        Experts(
            k.prepare_experts([Linear(weight, activation=s.activation, gated=True) for weight in ups]),
            k.prepare_experts([Linear(weight) for weight in downs]),
            s.num_experts_per_tok,
            s.norm_topk_prob,
        ),
    )
