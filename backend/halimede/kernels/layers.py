"""How a model describes its layers to the kernels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from halimede.kernels.weights.formats import Weight

if TYPE_CHECKING:
    from halimede.kernels.linear import Matrix

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "swiglu_oai", "swiglu_clamped"]
"""The last two are always gated, with the gate at most `Linear.limit`, and the value within it either way. gpt-oss's is
gate * sigmoid(1.702 gate) * (value + 1), and the other silu(gate) * value."""

PANEL = 16
"""Recurrent state is kept in pieces of this many columns."""

BIAS_MARGIN = 256
"""A `distance_bias` reaches so far beyond the longest sequence, since kernels read whole tiles."""


class Place(NamedTuple):
    """Where some bytes lie in every page of a cache group."""

    group: int
    row: int  # of the block table: which of the page's blocks
    offset: int  # within that block


_NOWHERE = Place(0, 0, -1)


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
    feeds: "Matrix | None" = None  # reads its output, which a kernel may therefore quantize at once


@dataclass
class GroupNorm:
    """An RMSNorm over each of a row's `groups` equal runs. Its weight is as wide as the row."""

    norm: Norm
    groups: int
    size: int  # what a group's sum of squares is divided by
    shared: int = 0  # if ranks hold parts of one group: the number of groups in the whole row
    first: int = 0  # this rank's first group among those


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
    ahead: torch.Tensor | None = None  # int32 [tokens], filled for each step: the later tokens that each sees too
    distance_bias: torch.Tensor | None = None  # [heads, 2 * reach]: added to a score, at reach + key's place - query's
    chunked: bool = False  # windows lie end to end, and a token sees only those before it in its own
    top_k: int = 0  # if so, a token sees only the at most so many that `Ops.select_tokens` last chose for it
    stride: int = 1  # of a latent: only the last token of each run of so many has a key
    lane: int = 0  # that key lies so many slots earlier, so that several such layers can share a place
    distant: "Attention | None" = None  # a latent with a window also sees the keys that were last chosen from this one
    key_scale: float = 1.0  # of an FP8 cache
    value_scale: float = 1.0
    place: Place = _NOWHERE  # these two come from `Kernels.add_attention`
    backend: str = ""

    @property
    def value_dim(self) -> int:
        return self.latent or self.head_dim

    @property
    def listed(self) -> bool:
        """Whether each token has a list of the keys that it sees."""
        return bool(self.top_k or (self.latent and self.window))

    @property
    def kind(self) -> str:
        if self.latent:
            return "latent attention"
        if self.chunked:
            return "attention in chunks"
        if self.ahead is not None:
            return "attention in both directions"
        return "attention" if self.sinks is None else "attention sinks"


@dataclass
class Compressor:
    """Makes one key of each run of `stride` tokens: in each dimension, a mean of their values weighted by a softmax.

    With two series, the run before counts too, by its first series, and the run itself by its second.
    """

    inputs: (
        Attention  # a latent with a window and no heads. A token's key there is its series of values, then of logits
    )
    stride: int
    biases: torch.Tensor  # [series * stride, dim]: added to the logits, the oldest token's first


@dataclass
class StreamGates:
    """Hyper-connections (Xie et al., 2025): how a branch reads several residual streams, and how it writes them.

    A row has a logit for reading each stream. Except in the last of a model, it then has one for writing each, and a
    square that mixes them, which Sinkhorn's iteration makes doubly stochastic.
    """

    streams: int
    scales: torch.Tensor  # these two are as wide as a row
    biases: torch.Tensor
    iterations: int
    eps: float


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

    With `skips` it is Mamba-2 (Dao and Gu, 2024), whose C, B and x are q, k and v. They keep their lengths, b equals
    a, and with step = softplus(a + bias):

    S = exp(-rate * step) * S + k (step * v).T;  out = (S.T q + skip * v) * silu(z)
    """

    shape: DeltaShape
    conv: torch.Tensor  # [key heads, taps, channels], the oldest tap first
    rates: torch.Tensor  # [value heads]
    biases: torch.Tensor  # [value heads]
    norm: Norm | None
    places: torch.Tensor  # from `CacheLayout.place_state`
    skips: torch.Tensor | None = None  # [value heads]
    conv_bias: torch.Tensor | None = None  # [key heads, channels]; given with `skips`
