"""The operations that a model is written in.

A model calls them once, inside `Kernels.record`, and the runner replays the result at every step. So they take no
sizes: what changes from step to step lies in the fixed buffers of a `Batch`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from halimede.kernels.formats import Weight
from halimede.kernels.sampling import SamplerOutput, SamplingRows

Rows = Any
"""A back end's activations: a row per token. Only that back end's operations take them."""

Matrix = Any
"""A `Linear` in a back end's own layout."""

Activation = Literal["silu", "gelu_tanh", "relu"]


@dataclass
class Batch:
    """One step's inputs. Tokens of all sequences lie end to end; only the counted part of each buffer is live."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    rope_positions: torch.Tensor  # [axes, tokens]; a view of `positions`, unless the model has several and fills it
    slots: torch.Tensor  # [tokens]: block * block_size + offset, where each token's K and V go
    starts: torch.Tensor  # [sequences + 1]: each sequence's first row
    lengths: torch.Tensor  # [sequences]: its length, this step's tokens included
    block_tables: torch.Tensor  # [sequences, blocks]
    logits_indices: torch.Tensor  # [logit rows]: the rows whose logits are wanted
    block_size: int
    num_tokens: int = 0
    num_sequences: int = 0
    num_logits: int = 0
    greedy: bool = False  # of each row of logits, only the place of the largest is wanted


@dataclass
class Linear:
    """activation(x @ weight.T + bias) * scale. If gated, the first half of the outputs is activated and multiplies
    the second half."""

    weight: Weight
    bias: torch.Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0


@dataclass
class Norm:
    """RMSNorm, or LayerNorm if it has a bias. The tensors come from `Kernels.constant`."""

    weight: torch.Tensor
    eps: float
    bias: torch.Tensor | None = None


@dataclass
class Rope:
    table: torch.Tensor  # [positions, rotated dims]: cosines, then sines
    axes: torch.Tensor  # [rotated dims]: the row of Batch.rope_positions that each column follows


@dataclass
class Attention:
    """One layer's causal attention, with this rank's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # a token sees this many, itself included
    q_norm: Norm | None = None  # RMSNorm over each head, before RoPE
    k_norm: Norm | None = None
    offset: int = -1  # of this layer's bytes in a KV block; set by Kernels.reserve


@dataclass
class Experts:
    """A mixture of gated MLPs. The matrices come from `Kernels.prepare_experts`."""

    up: Matrix
    down: Matrix
    top_k: int
    normalize: bool  # whether the chosen experts' shares are rescaled to sum to 1


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # of those that are not quantized
    cache: torch.dtype
    batch_invariant: bool = False  # sums keep one order whatever the batch, as they always do in the CPU kernels


class Summing(Protocol):
    summing: tuple[int, int, int] | None  # where the ranks share memory: the arguments of the native all-reduce

    def all_reduce(self, rows: torch.Tensor) -> None: ...


class Kernels(ABC):
    device: torch.device
    dtype: torch.dtype  # of activations

    def __init__(self, batch: Batch, precision: Precision) -> None:
        self.batch = batch
        self.precision = precision
        self.weight_bytes = 0
        self.formats: Counter[str] = Counter()  # weights, by the name of their format
        self.block_bytes = 0
        self.cache = torch.empty(0, 0, dtype=torch.uint8)  # [blocks, block_bytes], set by the runner before recording

    # Loading

    def keep_weights(self, source: str) -> None:  # noqa: B027
        """Allow prepared matrices to be kept for the next start. `source` names all that they are made from."""

    def loaded(self) -> None:  # noqa: B027
        """Every matrix has been prepared."""

    def constant(self, values: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A small tensor, where the kernels can read it."""
        return values.to(self.device, dtype, copy=True).contiguous()

    def reserve(self, layer: Attention) -> Attention:
        """Give a layer its place in every KV block."""
        layer.offset = self.block_bytes
        self.block_bytes += self.layer_bytes(layer)
        return layer

    @abstractmethod
    def layer_bytes(self, layer: Attention) -> int:
        """The size of one layer's keys and values in a block."""

    @abstractmethod
    def prepare(self, dense: Linear) -> Matrix: ...

    @abstractmethod
    def prepare_experts(self, experts: Sequence[Linear]) -> Matrix:
        """Like `prepare`, for matrices of one shape with no bias."""

    def prepare_head(self, dense: Linear) -> Matrix:
        """Like `prepare`, for the matrix that `head` takes. It may serve as an embedding too."""
        return self.prepare(dense)

    # Operations of a step

    def head(self, x: Rows, matrix: Matrix) -> Rows:
        """Like `linear`. But while the batch is `greedy`, logits that cannot be a row's largest may be approximate."""
        return self.linear(x, matrix)

    @abstractmethod
    def embed(self, table: Matrix, ids: torch.Tensor, first: int = 0, scale: float = 1.0) -> Rows:
        """Row `id - first` of the table's weight, times `scale`; zeros where the table has no such row."""

    @abstractmethod
    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    @abstractmethod
    def add(self, x: Rows, y: Rows) -> Rows: ...

    @abstractmethod
    def add_norm(self, x: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """norm(x + residual), and that sum. `residual` may be overwritten."""

    @abstractmethod
    def rotary(self, rope: Rope) -> Rows:
        """Each token's cosines and sines."""

    @abstractmethod
    def attention(self, qkv: Rows, layer: Attention, angles: Rows | None) -> Rows:
        """Normalise and rotate Q and K, store K and V, and attend to the cache. `qkv` may be overwritten.

        RoPE pairs dimension i with i + half of the rotated ones, which come first in a head.
        """

    @abstractmethod
    def experts(self, x: Rows, router_logits: Rows, experts: Experts) -> Rows: ...

    @abstractmethod
    def pick(self, x: Rows) -> Rows:
        """The rows that Batch.logits_indices names."""

    @abstractmethod
    def wrap(self, buffer: torch.Tensor, picked: bool = False) -> Rows:
        """A fixed [capacity, width] buffer, as rows: one per token, or one per pick."""

    @abstractmethod
    def call(self, function: Callable[..., object], *rows: Rows) -> None:
        """At this point of every step, call `function` with the live rows as tensors. It may change them in place."""

    def all_reduce(self, rows: Rows, communicator: Summing) -> None:
        """Replace `rows` by their sum over the ranks of a stage."""
        self.call(communicator.all_reduce, rows)

    # Running

    @abstractmethod
    def record(self, step: Callable[[], Rows]) -> Callable[[], torch.Tensor]:
        """A function that runs `step`'s operations on the current batch and returns its live rows."""

    @abstractmethod
    def sample(self, logits: torch.Tensor, rows: SamplingRows) -> SamplerOutput:
        """A token for each row of `logits`, which may be overwritten."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""
