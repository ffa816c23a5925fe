"""The layers that decoders share. Each holds one rank's slices, and gives that rank's part of a sum over ranks."""

from collections.abc import Callable
from dataclasses import dataclass

from halimede.kernels.interface import Attention, Experts, Kernels, Matrix, Norm, Rows


@dataclass
class SelfAttention:
    qkv: Matrix
    core: Attention
    out: Matrix


@dataclass
class MLP:
    up: Matrix  # with its gate and activation
    down: Matrix

    def __call__(self, k: Kernels, x: Rows) -> Rows:
        return k.linear(k.linear(x, self.up), self.down)


@dataclass
class MoE:
    """A rank holds the whole router, and the same columns of every expert."""

    router: Matrix
    experts: Experts

    def __call__(self, k: Kernels, x: Rows) -> Rows:
        return k.experts(x, k.linear(x, self.router), self.experts)


@dataclass
class Block:
    attention_norm: Norm
    attention: SelfAttention
    mlp_norm: Norm
    mlp: Callable[[Kernels, Rows], Rows]

    def __call__(
        self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None, reduce: Callable[[Rows], Rows]
    ) -> tuple[Rows, Rows]:
        """The hidden state goes in and comes out as two terms, so that their sum is fused into the next norm."""
        return self.finish(k, *self.attend(k, x, residual, angles), reduce)

    def attend(self, k: Kernels, x: Rows, residual: Rows | None, angles: Rows | None) -> tuple[Rows, Rows]:
        """The part in which tokens meet. What follows treats each row alone."""
        x, residual = k.add_norm(x, residual, self.attention_norm)
        return k.attention(k.linear(x, self.attention.qkv), self.attention.core, angles), residual

    def finish(self, k: Kernels, x: Rows, residual: Rows, reduce: Callable[[Rows], Rows]) -> tuple[Rows, Rows]:
        x, residual = k.add_norm(reduce(k.linear(x, self.attention.out)), residual, self.mlp_norm)
        return reduce(self.mlp(k, x)), residual
