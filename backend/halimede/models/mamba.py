"""The Mamba-2 layer. It runs on the delta rule's kernels and cache, with C, B and x as their q, k and v."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import AliasChoices, Field, PositiveInt, model_validator

from halimede.kernels.layers import DeltaRule, DeltaShape, GroupNorm, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.config import ModelConfig
from halimede.models.llama import Llama
from halimede.models.sharding import head_shares, scaled
from halimede.parallel.state import ParallelState
from halimede.protocol.errors import LoadError

_MOST_IN_GROUP = 16  # heads. A larger group is cut up, with its B and C repeated, so that there are enough tasks


class MambaConfig(ModelConfig):
    mamba_num_heads: PositiveInt = Field(128, validation_alias=AliasChoices("mamba_num_heads", "mamba_n_heads"))
    mamba_head_dim: PositiveInt = Field(64, validation_alias=AliasChoices("mamba_head_dim", "mamba_d_head"))
    n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    ssm_state_size: PositiveInt = Field(
        128, multiple_of=2, validation_alias=AliasChoices("ssm_state_size", "mamba_d_state")
    )
    conv_kernel: PositiveInt = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    use_conv_bias: bool = Field(True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias"))

    @model_validator(mode="after")
    def _check_mamba(self) -> "MambaConfig":
        if self.mamba_num_heads % self.n_groups:
            raise ValueError("the Mamba heads must be a multiple of their groups")
        return self

    @property
    def delta_shape(self) -> DeltaShape:
        heads, in_group = self.mamba_num_heads, self.mamba_num_heads // self.n_groups
        group = max(size for size in range(1, _MOST_IN_GROUP + 1) if in_group % size == 0)
        return DeltaShape(heads // group, heads, self.ssm_state_size, self.mamba_head_dim, self.conv_kernel)

    @property
    def most_ranks(self) -> int:
        return min(self.num_attention_heads, self.mamba_num_heads)


def has_free_steps(config: dict[str, Any]) -> bool:
    """Whether the step size has no limits. transformers 5 writes infinity as an object."""
    return config.get("time_step_limit") in (None, [0, math.inf], [0, {"__float__": "Infinity"}])


@dataclass
class Mamba:
    inputs: Matrix
    core: DeltaRule
    norm: GroupNorm
    out: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        return ops.group_norm(ops.delta_rule(ops.linear(x, self.inputs), self.core), self.norm)


def load_mamba(model: Llama, s: MambaConfig, prefix: str, biased: bool) -> Mamba:
    """`in_proj` gives z, x, B, C and the step sizes, and the convolution takes the middle three."""
    k, read, whole = model.kernels, model.weights.read, s.delta_shape
    heads, keys = head_shares(model.parallel, whole.value_heads, whole.key_heads)
    shape, inner = whole._replace(key_heads=len(keys), value_heads=len(heads)), whole.value_heads * whole.value_dim
    states, own = s.n_groups * whole.key_dim, scaled(heads, whole.value_dim)
    groups = [key * s.n_groups // whole.key_heads for key in keys]
    c, b = ([scaled(range(g, g + 1), whole.key_dim, first) for g in groups] for first in (inner + states, inner))

    def by_key_head(values: torch.Tensor) -> torch.Tensor:
        rows = [torch.tensor([row for part in parts for row in part]).view(len(keys), -1) for parts in (c, b, [own])]
        return values[torch.cat(rows, dim=1)]

    channels = inner + 2 * states
    conv = by_key_head(read(prefix + "conv1d.weight", (channels, 1, whole.taps))[:, 0]).transpose(1, 2)
    bias = read(prefix + "conv1d.bias", (channels,)) if s.use_conv_bias else torch.zeros(channels)
    rates, biases, skips = (
        read(prefix + name, (whole.value_heads,), heads).float() for name in ("A_log", "dt_bias", "D")
    )
    core = DeltaRule(
        shape, k.constant(conv), k.constant(rates.exp()), k.constant(biases), None, k.layout.place_state(shape),
        skips=k.constant(skips), conv_bias=k.constant(by_key_head(bias)),
    )  # fmt: skip
    steps = scaled(heads, 1, inner + channels)
    parts = [*(scaled(part, 1, inner) for part in (*c, *b, own)), own, steps, steps]
    inputs = [(prefix + "in_proj", inner + channels + whole.value_heads, part) for part in parts]
    norm = Norm(k.constant(read(prefix + "norm.weight", (inner,), own)), s.rms_norm_eps)
    return Mamba(
        model.matrices.load(model.read_column_parallel(inputs, biased)),
        core,
        _group_norm(norm, s, model.parallel),
        model.load_row_parallel(prefix + "out_proj", inner, own, biased),
    )


def _group_norm(norm: Norm, s: MambaConfig, parallel: ParallelState) -> GroupNorm:
    shape, size, ranks = s.delta_shape, s.mamba_num_heads // s.n_groups, parallel.tp_size
    shares = [head_shares(ParallelState(rank, ranks), shape.value_heads, shape.key_heads)[0] for rank in range(ranks)]
    whole = [heads.start % size == heads.stop % size == 0 for heads in shares]
    if not all(alone or heads[0] // size == heads[-1] // size for alone, heads in zip(whole, shares, strict=True)):
        raise LoadError(f"tensor_parallel_size: {ranks} cuts the {s.n_groups} Mamba groups unevenly")
    heads = shares[parallel.tp_rank]
    shared, first = (0, 0) if all(whole) else (s.n_groups, heads.start // size)
    return GroupNorm(norm, -(-len(heads) // size), size * shape.value_dim, shared, first)
