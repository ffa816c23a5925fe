"""The operations that a model is written in.

A model calls them once, inside `Kernels.record`, and the runner replays the result at every step. So they take no
sizes: what changes from step to step lies in the fixed buffers of a `Batch`.
"""

import heapq
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch

from halimede.kernels.formats import LazyWeight, Weight
from halimede.kernels.lora import Adapted, Lora
from halimede.kernels.sampling import SamplerOutput, SamplingRows
from halimede.protocol.cache import CacheGroup

Rows = Any
"""A back end's activations: a row per token. Only that back end's operations take them."""

Matrix = Any
"""A `Linear` in a back end's own layout."""

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "swiglu_oai"]
"""gpt-oss's is always gated: gate * sigmoid(1.702 gate) * (value + 1), with the gate at most `Linear.limit`, and the
value within it either way."""

PANEL = 16
"""Recurrent state is kept in pieces of this many columns."""


@dataclass
class Batch:
    """One step's inputs. Tokens of all sequences lie end to end; only the counted part of each buffer is live."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    rope_positions: torch.Tensor  # [axes, tokens]; a view of `positions`, unless the model has several and fills it
    ahead: torch.Tensor  # [tokens]: the later tokens that it sees too, as in an image; zero unless the model fills it
    adapters: torch.Tensor  # [tokens]: the slot of its LoRA adapter, or -1. Only kernels with `loras` read it
    starts: torch.Tensor  # [sequences + 1]: each sequence's first row
    lengths: torch.Tensor  # [sequences]: its length, this step's tokens included
    drafts: torch.Tensor  # [sequences]: this many of its last tokens are guesses
    groups: tuple[CacheGroup, ...]
    slots: list[torch.Tensor]  # by group, [lanes, tokens]: block * block_size + offset, where a token's K and V go
    block_tables: list[torch.Tensor]  # by group, [sequences, lanes, pages]
    logits_indices: torch.Tensor  # [logit rows]: the rows whose logits are wanted
    block_size: int
    num_tokens: int = 0
    num_sequences: int = 0
    num_logits: int = 0
    greedy: bool = False  # of each row of logits, only the place of the largest is wanted

    def slots_of(self, layer: "Attention") -> torch.Tensor:
        return self.slots[layer.group][layer.lane]

    def table_of(self, layer: "Attention") -> torch.Tensor:
        """[sequences, pages]. A page behind a sequence's window may be another's by now, and must not be read."""
        return self.block_tables[layer.group][:, layer.lane]


@dataclass
class Linear:
    """activation(x @ weight.T + bias) * scale. If gated, the first half of the outputs is activated and multiplies
    the second half."""

    weight: Weight
    bias: torch.Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    limit: float = 0.0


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
    latent: int = 0  # if so, there is one KV head and no V: a key's last so many dimensions are the value too
    sinks: torch.Tensor | None = None  # [heads]: a logit that takes its share of each softmax, and has no value
    gains: torch.Tensor | None = None  # [positions]: a factor on the queries
    ahead: bool = False  # Batch.ahead may be other than zero
    group: int = 0  # these three are set by Kernels.reserve
    lane: int = 0
    offset: int = -1  # of this layer's bytes in a block

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim


class DeltaShape(NamedTuple):
    """Of a gated delta net. Each key head serves a run of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution over time

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """A key head's inputs to the convolution: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    def ring(self, replay: int) -> int:
        return max(self.taps - 1 + replay, 1)

    def pieces(self, replay: int) -> list[int]:
        """The sizes of what a page holds for one key head, in float32s.

        First, as an int32, the tokens that the state has seen. Then a ring of the latest tokens' channels, b and a,
        which feeds the convolution, and runs accepted drafts again. Then each value head's state, in panels.
        """
        row, panels = self.channels + 2 * self.group, self.group * -(-self.value_dim // PANEL)
        return [PANEL] + [row + -row % PANEL] * self.ring(replay) + [self.key_dim * PANEL] * panels


@dataclass
class DeltaRule:
    """One layer's gated delta net (Yang et al., 2024), with this rank's heads. For each token and value head:

    q, k, v = silu(conv(q, k, v)), with k of length 1, and q of length key_dim ** -0.5
    S *= exp(-rate * softplus(a + bias));  S += k (sigmoid(b) * (v - k.T S)).T;  out = norm(S.T q) * silu(z)
    """

    shape: DeltaShape
    conv: torch.Tensor  # [key heads, taps, channels], the oldest tap first
    rates: torch.Tensor  # [value heads]
    biases: torch.Tensor  # [value heads]
    norm: Norm
    places: (
        torch.Tensor
    )  # int32 [key heads, pieces, 2]: a piece's lane, and its offset in float32s; Kernels.place_state


@dataclass
class Experts:
    """A mixture of gated MLPs. The matrices come from `Kernels.prepare_experts`."""

    up: Matrix
    down: Matrix
    top_k: int
    normalize: bool  # whether the chosen experts' shares are rescaled to sum to 1
    sigmoid: bool = False  # each expert is scored alone, not by a softmax
    bias: torch.Tensor | None = None  # [experts]: added to the scores for the choice, and not for the shares
    groups: int = 1  # equal runs of experts. A group's score is its best, or with `sigmoid` the sum of its best two
    top_groups: int = 1  # experts are chosen from this many groups


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # of those that are not quantized
    cache: torch.dtype
    batch_invariant: bool = False  # sums keep one order whatever the batch, as they always do in the CPU kernels


class Runs(NamedTuple):
    """Bytes of a block: `repeats` runs of `size`, each `stride` after the last."""

    offset: int
    size: int
    repeats: int = 1
    stride: int = 0


class Summing(Protocol):
    summing: tuple[int, int, int] | None  # where the ranks share memory: the arguments of the native all-reduce

    def all_reduce(self, rows: torch.Tensor) -> None: ...


class Kernels(ABC):
    device: torch.device
    dtype: torch.dtype  # of activations
    cache_layout: str  # back ends that give the same name can read each other's cache
    lora_class = Lora

    def __init__(self, batch: Batch, precision: Precision) -> None:
        self.batch = batch
        self.precision = precision
        self.weight_bytes = 0
        self.formats: Counter[str] = Counter()  # weights, by the name of their format
        self._lanes = [[0] * group.width for group in batch.groups]  # the bytes that are taken in each one's block
        self.cache = torch.empty(0, 0, dtype=torch.uint8)  # [blocks, block_bytes], set by the runner before recording
        self.lora_room: tuple[int, int] | None = None  # slots and rank, set before loading if adapters are to be served
        self.loras: list[Lora] = []

    @property
    def block_bytes(self) -> int:
        return max(map(max, self._lanes))

    # Loading

    def keep_weights(self, source: str) -> None:  # noqa: B027
        """Allow prepared matrices to be kept for the next start. `source` names all that they are made from."""

    def loaded(self) -> None:  # noqa: B027
        """Every matrix has been prepared."""

    def constant(self, values: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A small tensor, where the kernels can read it."""
        return values.to(self.device, dtype, copy=True).contiguous()

    def reserve(self, layer: Attention) -> Attention:
        """Give a layer its place in every page of its group. The first takes those that have no group of their own."""
        windows = {group.reach + 1: index for index, group in enumerate(self.batch.groups) if not group.recurrent}
        layer.group = windows.get(layer.window or 0, 0)
        layer.lane, layer.offset = self.place(layer.group, [self.layer_bytes(layer)])[0]
        return layer

    def place_state(self, shape: DeltaShape) -> torch.Tensor:
        """For `DeltaRule.places`. The recurrent group is the last."""
        sizes = [4 * size for size in shape.pieces(self.batch.groups[-1].replay)] * shape.key_heads
        places = torch.tensor(self.place(-1, sizes)) // torch.tensor([1, 4])
        return self.constant(places.view(shape.key_heads, -1, 2), torch.int32)

    def place(self, group: int, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The lane and the offset of so many bytes each, in a group's pages. Each goes to the emptiest lane."""
        lanes, places = self._lanes[group], []
        emptiest = sorted((taken, lane) for lane, taken in enumerate(lanes))
        for size in sizes:
            offset, lane = emptiest[0]
            lanes[lane] += size
            heapq.heapreplace(emptiest, (lanes[lane], lane))
            places.append((lane, offset))
        return places

    @abstractmethod
    def layer_bytes(self, layer: Attention) -> int:
        """The size of one layer's keys and values in a block."""

    @abstractmethod
    def head_runs(self, layer: Attention, head: int) -> list[Runs]:
        """Where one of a layer's KV heads lies in a block."""

    @abstractmethod
    def prepare(self, dense: Linear) -> Matrix: ...

    @abstractmethod
    def prepare_experts(self, experts: Sequence[Linear]) -> Matrix:
        """Like `prepare`, for matrices of one shape."""

    def prepare_heads(self, heads: Sequence[Linear]) -> Matrix:
        """For `linear_heads`."""
        return self._adaptable(self.prepare_experts(heads), [head.weight for head in heads], by_head=True)

    def prepare_head(self, dense: Linear) -> Matrix:
        """Like `prepare`, for the matrix that `head` takes."""
        return self.prepare(dense)

    def tie(self, head: Matrix, table: Weight) -> Matrix:
        """The head as an embedding too. Each has adapters of its own."""
        return self._adaptable(self._terms(head)[0], [table])

    def _adaptable(self, matrix: Matrix, weights: Sequence[Weight], by_head: bool = False) -> Matrix:
        named = [weight for weight in weights if isinstance(weight, LazyWeight) and weight.origins]
        if not (self.lora_room and named):
            return matrix
        self.loras.append(self.lora_class(named, by_head, *self.lora_room, self))
        return Adapted(matrix, self.loras[-1])

    def _terms(self, matrix: Matrix) -> tuple[Matrix, Lora | None]:
        """A draft that borrows its target's matrix runs it without adapters."""
        return (matrix.matrix, matrix.lora if self.loras else None) if isinstance(matrix, Adapted) else (matrix, None)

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
    def linear_heads(self, x: Rows, matrices: Matrix, heads: int) -> Rows:
        """Each head of a row times a matrix of its own. They come from `prepare_heads`."""

    @abstractmethod
    def concat(self, x: Rows, y: Rows, heads: int = 1) -> Rows:
        """Each head of x, followed by that of y."""

    @abstractmethod
    def gate(self, x: Rows, logits: Rows) -> Rows:
        """x * sigmoid(logits), which are as wide as x, or one for a row."""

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
    def delta_rule(self, x: Rows, layer: DeltaRule) -> Rows:
        """A row of `x` is q, k, v, z, b and a, each for all heads.

        A sequence's state goes on from the page of its last token, and is left in each page that the step ends or
        fills. A chunk with drafts leaves the state of its start, and the next one first replays what was accepted.
        """

    @abstractmethod
    def experts(self, x: Rows, router_logits: Rows, experts: Experts) -> Rows: ...

    @abstractmethod
    def pick(self, x: Rows) -> Rows:
        """The rows that Batch.logits_indices names. The rest of the recording works on such rows alone."""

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
