"""The operations that a model is written in.

An `Ops` is the context of one pass through a model's code. On a CPU that pass is recorded once and then replayed, so
operations take no sizes: what changes from step to step lies in the fixed buffers of the `Batch`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol

from torch import Tensor

from halimede.kernels.layers import Attention, Compressor, DeltaRule, GroupNorm, Norm, Rope, StreamGates
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.moe import Experts
from halimede.kernels.weights.lora import Lora

if TYPE_CHECKING:
    from halimede.kernels.backend import Kernels


class TensorParallel(Protocol):
    """The ranks of a stage."""

    summing: tuple[int, int, int] | None  # where they share memory: its address, this rank's place, and their number

    def all_reduce(self, rows: Tensor) -> None: ...


class Ops(ABC, Generic[Rows]):
    def __init__(self, kernels: "Kernels", cache: Tensor, peers: TensorParallel | None, picked: bool) -> None:
        """If `picked`, it works on the rows that `Batch.logits_indices` names. Otherwise each token has one."""
        self.kernels, self.batch, self.cache, self.peers, self.picked = kernels, kernels.batch, cache, peers, picked
        self._plans: dict[object, Any] = {}

    def lora_of(self, matrix: Matrix) -> Lora | None:
        """A draft that borrows its target's matrix runs it without adapters."""
        return matrix.lora if self.kernels.matrices.loras else None

    # Compound operations. A back end overrides those that it can fuse.

    def reduce_add_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """`add_norm`, where x is this rank's part of a sum."""
        return self.add_norm(self.all_reduce(x), residual, norm)

    def group_norm(self, x: Rows, layer: GroupNorm) -> Rows:
        squares = self.mean_squares(x, layer)
        return self.divide_by_roots(x, self.all_reduce(squares) if layer.shared else squares, layer)

    def mlp(self, x: Rows, up: Matrix, down: Matrix) -> Rows:
        return self.linear(self.linear(x, up), down)

    def attention(self, qkv: Rows, layer: Attention, angles: Rows | None) -> Rows:
        return self.attend(self.store_kv(qkv, layer, angles), layer)

    def attend(self, queries: Rows, layer: Attention) -> Rows:
        backend = self.kernels.attention_backends[layer.backend]
        seen = layer.window, layer.top_k, id(layer.ahead), layer.distant and layer.distant.stride
        key = layer.backend, layer.heads, layer.kv_heads, layer.head_dim, *seen
        if key not in self._plans:
            self._plans[key] = backend.plan(self, layer)
        return backend.run(self, queries, layer, self._plans[key])

    def experts(self, x: Rows, router_logits: Rows, layer: Experts) -> Rows:
        return self.kernels.moe(self, x, router_logits, layer)

    def head(self, x: Rows, matrix: Matrix) -> Rows:
        """Like `linear`. But in a greedy step, logits that cannot be a row's largest may be approximate."""
        return self.linear(x, matrix)

    def all_reduce(self, rows: Rows) -> Rows:
        """Replaces the rows by their sum over the ranks of the stage."""
        if self.peers:
            self.call(self.peers.all_reduce, rows)
        return rows

    # Single operations

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0) -> Rows:
        """Row `id - first` of the table's weight, times `scale`; zeros where the table has no such row."""

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def linear_heads(self, x: Rows, matrices: Matrix, heads: int) -> Rows:
        """Each head of a row times a matrix of its own."""

    @abstractmethod
    def concat(self, x: Rows, y: Rows, heads: int = 1) -> Rows:
        """Each head of x, followed by that of y."""

    @abstractmethod
    def gate(self, x: Rows, logits: Rows) -> Rows:
        """x * sigmoid(logits), which are as wide as x, or one for a row."""

    @abstractmethod
    def add(self, x: Rows, y: Rows) -> Rows: ...

    @abstractmethod
    def scale(self, x: Rows, factor: float) -> Rows: ...

    @abstractmethod
    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """cap * tanh(x / cap)"""

    @abstractmethod
    def largest(self, x: Rows) -> Rows:
        """Each row's largest value."""

    @abstractmethod
    def mean_squares(self, x: Rows, layer: GroupNorm) -> Rows:
        """In float32, for each group. Those of other ranks are 0."""

    @abstractmethod
    def divide_by_roots(self, x: Rows, squares: Rows, layer: GroupNorm) -> Rows:
        """The rest of `group_norm`."""

    @abstractmethod
    def add_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """norm(x + residual), and that sum. `residual` may be overwritten."""

    @abstractmethod
    def rotary(self, rope: Rope) -> Rows:
        """Each token's cosines and sines."""

    @abstractmethod
    def store_kv(self, qkv: Rows, layer: Attention, angles: Rows | None) -> Rows:
        """Normalises and rotates Q and K, writes K and V to the cache, and gives the queries. `qkv` may be overwritten.

        RoPE pairs dimension i with i + half of the rotated ones, which come first in a head.
        """

    @abstractmethod
    def select_tokens(self, queries: Rows, weights: Rows | None, indexer: Attention) -> None:
        """Chooses the `top_k` tokens that each one sees in the layers that follow. Of equals, it takes the earlier.

        The indexer's keys are cached as a latent's are. A token scores the sum of weight * relu(q . k) over its heads.
        With a `stride`, the choice is among the runs that have ended. With no heads and no weights, all score 0.
        """

    @abstractmethod
    def compress(self, x: Rows, layer: Compressor) -> Rows:
        """Once `store_kv` has stored these inputs. A token that does not end a run gets zeros."""

    @abstractmethod
    def rotate_pairs(self, x: Rows, angles: Rows, heads: int, backwards: bool = False) -> Rows:
        """RoPE on adjacent pairs of each head's last dimensions."""

    @abstractmethod
    def stream_shares(self, logits: Rows, layer: StreamGates) -> Rows:
        """In float32."""

    @abstractmethod
    def mix_streams(self, x: Rows, shares: Rows, first: int, inputs: int, outputs: int) -> Rows:
        """Stream j of the result is the sum of x's streams i, each times its row's share first + i * outputs + j."""

    @abstractmethod
    def delta_rule(self, x: Rows, layer: DeltaRule) -> Rows:
        """A row of `x` is q, k, v, z, b and a, each for all heads.

        A sequence's state goes on from the page of its last token, and is left in each page that the step ends or
        fills. A chunk with drafts leaves the state of its start, and the next one first replays what was accepted.
        """

    @abstractmethod
    def pick(self, x: Rows) -> Rows:
        """The picked rows, of those that the body gave for every token."""

    @abstractmethod
    def wrap(self, buffer: Tensor) -> Rows:
        """A fixed [capacity, width] buffer, as rows."""

    @abstractmethod
    def call(self, function: Callable[..., object], *rows: Rows) -> None:
        """At this point of every step, calls `function` with the live rows as tensors. It may change them in place."""
