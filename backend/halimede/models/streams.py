"""Hyper-connections: a hidden state of several streams. Each branch reads a mixture of them, and adds to them."""

from collections.abc import Callable
from dataclasses import dataclass

from halimede.kernels.layers import Norm, StreamGates
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.layers import Block


@dataclass
class HyperConnection:
    norm: Norm
    projection: Matrix
    gates: StreamGates

    def read(self, ops: Ops[Rows], streams: Rows) -> tuple[Rows, Rows]:
        """The mixture, and all the shares."""
        shares = ops.stream_shares(ops.linear(ops.add_norm(streams, None, self.norm)[0], self.projection), self.gates)
        return ops.mix_streams(streams, shares, 0, self.gates.streams, 1), shares

    def around(self, ops: Ops[Rows], streams: Rows, norm: Norm, branch: Callable[[Rows], Rows]) -> Rows:
        (x, shares), count = self.read(ops, streams), self.gates.streams
        added = ops.all_reduce(branch(ops.add_norm(x, None, norm)[0]))
        return ops.mix_streams(ops.concat(added, streams), shares, count, 1 + count, count)


@dataclass
class HyperBlock(Block):
    around_attention: HyperConnection
    around_mlp: HyperConnection

    def __call__(self, ops: Ops[Rows], streams: Rows, angles: Rows | None) -> Rows:
        def attend(x: Rows) -> Rows:
            return ops.linear(self.attention(ops, x, angles), self.attention.out)

        streams = self.around_attention.around(ops, streams, self.attention_norm, attend)
        return self.around_mlp.around(ops, streams, self.mlp_norm, lambda x: self.mlp(ops, x))
