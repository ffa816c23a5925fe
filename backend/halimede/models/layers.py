"""The layers that decoders share. Each holds one rank's slices, and gives that rank's part of a sum over ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch

from halimede.kernels.interface import Attention, DeltaRule, Experts, Kernels, Matrix, Norm, Rows

FeedForward = Callable[[Kernels, Rows], Rows]


class Mixer(Protocol):
    """The part of a layer in which tokens meet. Its output projection is left to the block."""

    out: Matrix

    @property
    def core(self) -> Attention | DeltaRule: ...

    def __call__(self, k: Kernels, x: Rows, angles: Rows | None) -> Rows: ...


@dataclass
class SelfAttention:
    qkv: Matrix
    core: Attention
    out: Matrix
    gate: Matrix | None = None  # on each head's output

    def __call__(self, k: Kernels, x: Rows, angles: Rows | None) -> Rows:
        y = k.attention(k.linear(x, self.qkv), self.core, angles)
        return y if self.gate is None else k.gate(y, k.linear(x, self.gate))


@dataclass
class MLP:
    up: Matrix  # with its gate and activation
    down: Matrix

    def __call__(self, k: Kernels, x: Rows) -> Rows:
        return k.linear(k.linear(x, self.up), self.down)


@dataclass
class Dense:
    """A small layer on a pooled vector. It runs on the host, a vector at a time."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass
class MoE:
    """A rank holds the whole router, and the same columns of every expert."""

    router: Matrix
    experts: Experts
    shared: FeedForward | None = None  # an expert that every token passes
    shared_gate: Matrix | None = None

    def __call__(self, k: Kernels, x: Rows) -> Rows:
        routed = k.experts(x, k.linear(x, self.router), self.experts)
        if self.shared is None:
            return routed
        shared = self.shared(k, x)
        return k.add(routed, shared if self.shared_gate is None else k.gate(shared, k.linear(x, self.shared_gate)))


@dataclass
class Block:
    attention_norm: Norm
    attention: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    rope: int = field(default=0, kw_only=True)  # which of the model's it takes

    def __call__(
        self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None, reduce: Callable[[Rows], Rows]
    ) -> tuple[Rows, Rows]:
        """The hidden state goes in and comes out as two terms, so that their sum is fused into the next norm."""
        return self.finish(k, *self.attend(k, x, residual, angles), reduce)

    def attend(self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None) -> tuple[Rows, Rows]:
        """The part in which tokens meet. What follows treats each row alone."""
        x, residual = k.add_norm(x, residual, self.attention_norm)
        return self.attention(k, x, angles), residual

    def finish(self, k: Kernels, x: Rows, residual: Rows, reduce: Callable[[Rows], Rows]) -> tuple[Rows, Rows]:
        x, residual = k.add_norm(reduce(k.linear(x, self.attention.out)), residual, self.mlp_norm)
        return reduce(self.mlp(k, x)), residual


@dataclass
class SandwichBlock(Block):
    """It normalises what each branch adds, as well as what it reads."""

    after_attention: Norm
    after_mlp: Norm

    def finish(self, k: Kernels, x: Rows, residual: Rows, reduce: Callable[[Rows], Rows]) -> tuple[Rows, Rows]:
        x = k.add_norm(reduce(k.linear(x, self.attention.out)), None, self.after_attention)[0]
        x, residual = k.add_norm(x, residual, self.mlp_norm)
        return k.add_norm(reduce(self.mlp(k, x)), None, self.after_mlp)[0], residual


class PostNormBlock(Block):
    """A norm's output is also the residual. The first norm is the one that ends the layer before."""

    def attend(self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None) -> tuple[Rows, Rows]:
        x = k.add_norm(x, residual, self.attention_norm)[0]
        return self.attention(k, x, angles), x

    def finish(self, k: Kernels, x: Rows, residual: Rows, reduce: Callable[[Rows], Rows]) -> tuple[Rows, Rows]:
        x = k.add_norm(reduce(k.linear(x, self.attention.out)), residual, self.mlp_norm)[0]
        return reduce(self.mlp(k, x)), x
