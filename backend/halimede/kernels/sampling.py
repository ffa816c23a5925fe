"""What every sampler is given, and gives back.

The controls apply in transformers' order: logit bias, penalties, banned and masked tokens, temperature, top-k, top-p,
min-p, typical-p, watermark. Tokens that tie at a cut are all kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.staging import upload
from halimede.protocol.request import PositionLogprobs

NOT_FINITE = -1
NONE_ALLOWED = -2
WATERMARK_BIAS = 2.0
HUGE = 1e30  # extreme temperatures and penalties saturate here, where float32 still orders them

SLOT, POSITION, PROMPT, FORCED, TOP, TOP_K, BIASES, BANNED, MASK, GREEN, MODE = range(11)
"""The int32 columns of `SamplingRows.table`.

SLOT            the sequence's row in `SamplingState`
POSITION        of the token to choose; penalties count the tokens before it
PROMPT          the prompt's length
FORCED          1 to score the token that is already at that position, instead of choosing one
TOP             give logprobs with this many alternatives, or none if it is -1
BIASES, BANNED  how many of the slot's apply
MASK, GREEN     rows of `SamplingRows.masks`, or -1: the tokens that a grammar allows, and that the watermark favours
MODE            of its logprobs: PROCESSED ones are of the distribution that is drawn from, and LOGITS not normalised
"""
PROCESSED, LOGITS = 1, 2
INVERSE, TOP_P, MIN_P, TYPICAL_P, REPETITION, FREQUENCY, PRESENCE, UNIFORM, WIDTH = range(11, 20)
"""Its float32 columns. INVERSE is 1 / temperature, or 0 for greedy. The token drawn is the one at the point UNIFORM of
the cumulative distribution."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]


class SamplingState(NamedTuple):
    """A row for each slot, where the logits are."""

    tokens: Tensor  # int32
    bias_ids: Tensor  # int32
    biases: Tensor  # float32
    banned: Tensor  # int32


@dataclass(slots=True)
class SamplingRows:
    """How to pick a token from each row of logits."""

    state: SamplingState
    table: np.ndarray  # int32 [rows, WIDTH]
    masks: np.ndarray  # uint8 [any, mask_bytes]: token t is bit t % 8 of byte t // 8
    on_device: Tensor | None = None  # the table, where only the device knows the positions. The host's are no lower

    def __getitem__(self, rows: slice) -> "SamplingRows":
        return SamplingRows(
            self.state, self.table[rows], self.masks, None if self.on_device is None else self.on_device[rows]
        )

    def uploaded(self, device: torch.device) -> Tensor:
        """The table. What was written into the host's for masks is in it."""
        table = upload(self.table, device, np.int32)
        if self.on_device is not None:
            for column in (POSITION, BANNED, UNIFORM):
                table[:, column] = self.on_device[:, column]
        return table

    @property
    def unedited(self) -> bool:
        """Whether every token is drawn from the logits as they are, with no bias, penalty, ban, mask or watermark."""
        floats = self.table.view(np.float32)
        edits = self.table[:, BIASES : BANNED + 1].any() or (self.table[:, MASK : GREEN + 1] >= 0).any()
        return not (edits or (floats[:, REPETITION] != 1).any() or floats[:, FREQUENCY : PRESENCE + 1].any())


class SamplerOutput(NamedTuple):
    """A row that failed has the token NOT_FINITE or NONE_ALLOWED."""

    tokens: Tensor  # int32, where the logits are, so that they can feed the next step at once
    wait: Callable[[], tuple[np.ndarray, dict[int, PositionLogprobs]]]  # for the host's copy, and logprobs by row


class Sampler(ABC):
    @abstractmethod
    def sample(self, logits: Tensor, rows: SamplingRows) -> SamplerOutput:
        """A token for each row of `logits`, which may be overwritten."""


def alternatives(tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    """Without those that a cut has ruled out."""
    return [(token, logprob) for token, logprob in zip(tokens, logprobs, strict=False) if logprob > -np.inf]


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 128) * 16


def uniform(starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each position's random number in [0, 1): SplitMix64's output there, from a start that is `mix` of the seed."""
    return (mix(starts + positions.astype(np.uint64) * _GOLDEN) >> np.uint64(11)) / 2**53


def mix(values: np.ndarray) -> np.ndarray:
    values = values + _GOLDEN
    for shift, factor in _ROUNDS:
        values = (values ^ values >> shift) * factor
    return values ^ values >> np.uint64(31)


@lru_cache(maxsize=256)
def green_mask(previous_token: int, vocab_size: int) -> np.ndarray:
    """The tokens that the watermark favours. Drawn on the CPU on every device, so that one detector finds them."""
    generator = torch.Generator().manual_seed(15485863 * previous_token)
    green = np.zeros(8 * mask_bytes(vocab_size), bool)
    green[torch.randperm(vocab_size, generator=generator)[: vocab_size // 4].numpy()] = True
    return np.packbits(green, bitorder="little")
