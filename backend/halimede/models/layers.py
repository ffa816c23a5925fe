"""The layers that decoders share. Each holds one rank's slices, and gives that rank's part of a sum over ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol

import torch

from halimede.kernels.layers import Attention, DeltaRule, Norm
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.moe import Experts
from halimede.kernels.ops import Ops


@dataclass
class Hidden(Generic[Rows]):
    """The hidden state as two terms, so that their sum, and the sum over ranks, can be fused into the next norm."""

    branch: Rows
    residual: Rows | None = None
    partial: bool = False  # the branch is this rank's part of a sum

    def norm(self, ops: Ops[Rows], norm: Norm) -> tuple[Rows, Rows]:
        """The state after the norm, and before it. This one is used up."""
        return (ops.reduce_add_norm if self.partial else ops.add_norm)(self.branch, self.residual, norm)

    def reduced(self, ops: Ops[Rows]) -> "Hidden[Rows]":
        """This one is used up."""
        return Hidden(ops.all_reduce(self.branch), self.residual) if self.partial else self

    def total(self, ops: Ops[Rows]) -> Rows:
        assert self.residual is not None
        return ops.add(self.reduced(ops).branch, self.residual)


class FeedForward(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows: ...


class Mixer(Protocol):
    """The part of a layer in which tokens meet. Its output projection is left to the block."""

    out: Matrix

    @property
    def core(self) -> Attention | DeltaRule: ...

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows: ...


@dataclass
class SelfAttention:
    qkv: Matrix
    core: Attention
    out: Matrix
    gate: Matrix | None = None  # on each head's output

    def __call__(self, ops: Ops[Rows], x: Rows, angles: Rows | None) -> Rows:
        y = ops.attention(ops.linear(x, self.qkv), self.core, angles)
        return y if self.gate is None else ops.gate(y, ops.linear(x, self.gate))


@dataclass
class MLP:
    up: Matrix  # with its gate and activation
    down: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.mlp(x, self.up, self.down)


@dataclass
class Dense:
    """A small layer on a pooled vector. It runs on the host, a vector at a time."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None
    name: str = ""  # under which an adapter may have saved another

    def __post_init__(self) -> None:
        self.weight = self.weight.to(torch.float32, copy=True).contiguous()
        self.bias = None if self.bias is None else self.bias.to(torch.float32, copy=True)


ReadDense = Callable[[str, int, bool | None, Callable[[torch.Tensor], torch.Tensor] | None], Dense]
"""Takes its name, its outputs, whether it has a bias (None if it may), and its activation."""


@dataclass
class MoE:
    """A rank holds the whole router, and either the same columns of every expert or some whole ones."""

    router: Matrix
    experts: Experts
    shared: FeedForward | None = None  # an expert that every token passes
    shared_gate: Matrix | None = None

    def routed(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.experts(x, ops.linear(x, self.router), self.experts)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        routed = self.routed(ops, x)
        if self.shared is None:
            return routed
        shared = self.shared(ops, x)
        return ops.add(
            routed, shared if self.shared_gate is None else ops.gate(shared, ops.linear(x, self.shared_gate))
        )


@dataclass
class Block:
    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    rope: int = field(default=0, kw_only=True)  # which of the model's it takes

    def __post_init__(self) -> None:
        if isinstance(self.attention, SelfAttention):
            self.attention_norm = replace(self.attention_norm, feeds=self.attention.qkv)
        if isinstance(self.mlp, MLP):
            self.mlp_norm = replace(self.mlp_norm, feeds=self.mlp.up)

    def attend(self, ops: Ops[Rows], hidden: Hidden[Rows], angles: Rows | None) -> tuple[Rows, Rows]:
        """The part in which tokens meet. It gives attention's output, and the residual."""
        x, residual = hidden.norm(ops, self.attention_norm)
        return self.attention(ops, x, angles), residual

    def finish(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Hidden[Rows]:
        """The rest, which treats each row alone."""
        x, residual = ops.reduce_add_norm(ops.linear(x, self.attention.out), residual, self.mlp_norm)
        return Hidden(self.mlp(ops, x), residual, partial=True)


@dataclass
class SandwichBlock(Block):
    """It normalises what each branch adds, as well as what it reads."""

    after_attention: Norm
    after_mlp: Norm

    def finish(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Hidden[Rows]:
        x, _ = ops.reduce_add_norm(ops.linear(x, self.attention.out), None, self.after_attention)
        x, residual = ops.add_norm(x, residual, self.mlp_norm)
        x, _ = ops.reduce_add_norm(self.mlp(ops, x), None, self.after_mlp)
        return Hidden(x, residual)


class MixerBlock(Block):
    """A layer with no MLP."""

    def __init__(self, norm: Norm, mixer: Mixer) -> None:
        self.attention_norm, self.attention = norm, mixer

    def finish(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Hidden[Rows]:
        return Hidden(ops.linear(x, self.attention.out), residual, partial=True)


class PostNormBlock(Block):
    """A norm's output is also the residual. The first norm is the one that ends the layer before."""

    def attend(self, ops: Ops[Rows], hidden: Hidden[Rows], angles: Rows | None) -> tuple[Rows, Rows]:
        x, _ = hidden.norm(ops, self.attention_norm)
        return self.attention(ops, x, angles), x

    def finish(self, ops: Ops[Rows], x: Rows, residual: Rows) -> Hidden[Rows]:
        x, _ = ops.reduce_add_norm(ops.linear(x, self.attention.out), residual, self.mlp_norm)
        return Hidden(self.mlp(ops, x), x, partial=True)
