"""What changes from step to step: the contents of fixed buffers, and how much of each is live."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from halimede.kernels.layers import Attention
from halimede.protocol.cache import CacheGroup


@dataclass(frozen=True)
class Batch:
    """A step's inputs. The tokens of all its sequences lie end to end."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rope_positions: Tensor  # [axes, tokens]; a view of `positions`, unless the model has several and fills it
    adapters: Tensor  # [tokens]: the slot of its LoRA adapter, or -1. It is filled only if adapters are served
    starts: Tensor  # [sequences + 1]: each sequence's first row
    lengths: Tensor  # [sequences]: its length, this step's tokens included
    drafts: Tensor  # [sequences]: this many of its last tokens are guesses
    groups: tuple[CacheGroup, ...]
    slots: list[Tensor]  # by group, [width, tokens]: block * block_size + offset, where a token's K and V go
    block_tables: list[Tensor]  # by group, [sequences, width, pages]
    logits_indices: Tensor  # [picks]: the rows whose logits are wanted
    block_size: int

    @property
    def max_tokens(self) -> int:
        return len(self.token_ids)

    def slots_of(self, layer: Attention) -> Tensor:
        return self.slots[layer.place.group][layer.place.row]

    def table_of(self, layer: Attention) -> Tensor:
        """[sequences, pages]. A page behind a sequence's window may be another's by now, and must not be read."""
        return self.block_tables[layer.place.group][:, layer.place.row]


class StepContext(NamedTuple):
    tokens: int
    sequences: int
    picks: int = 0  # rows that go on to the head
    greedy: bool = False  # of each row of logits, only the place of the largest is wanted
