"""How a model's cache is cut up, as far as the scheduler must know.

The pool has blocks of one size. Layers with the same kind of cache form a group, and a sequence has a table of pages
for each group. A page stands for a run of positions, and takes as many blocks as the group's layers need.
"""

import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

UNLIMITED = 1 << 30


class CacheGroup(NamedTuple):
    """Full and latent attention read every page, and a window only the latest ones.

    A recurrent page holds the state after the last of its positions that has run. So a token reads the page of the one
    before it, and a full page is a checkpoint.
    """

    span: int  # positions in a page
    pages: int  # in the longest sequence
    width: int = 1  # blocks in a page. Each has a row of its own in the block table
    reach: int = UNLIMITED  # a token reads this many positions before its own
    recurrent: bool = False
    replay: int = 0  # if recurrent: the tokens of a chunk with drafts, which a page notes until they are checked

    @classmethod
    def full(cls, block_size: int, max_model_len: int) -> "CacheGroup":
        return cls(block_size, -(-max_model_len // block_size))

    @property
    def bounded(self) -> bool:
        return self.reach < UNLIMITED

    def covering(self, tokens: int) -> int:
        return -(-tokens // self.span)

    def read_at(self, position: int) -> range:
        """The pages that a sequence needs to go on from here."""
        return range(max(position - self.reach, 0) // self.span, self.covering(position))

    def can_undo(self, start: int, end: int) -> bool:
        """Whether these positions may run as a guess. A guess must not touch a checkpoint."""
        return not self.recurrent or 0 < start % self.span < self.span - (end - start)


def first_columns(groups: Sequence[CacheGroup]) -> list[int]:
    """A sequence's tables lie end to end, row after row. Gives where each group's starts, and the end."""
    return list(accumulate((group.width * group.pages for group in groups), initial=0))


def blocks_needed(groups: Sequence[CacheGroup], tokens: int) -> int:
    """The fewest blocks in which a sequence can reach this length."""
    return sum(group.width * min(group.covering(tokens), group.covering(group.reach) + 1) for group in groups)


def blocks_kept(groups: Sequence[CacheGroup], tokens: int) -> int:
    """The blocks of a sequence of this length, with those behind its windows and all its checkpoints."""
    return sum(group.width * group.covering(tokens) for group in groups)


def token_capacity(groups: Sequence[CacheGroup], blocks: int) -> int:
    """The longest sequence that so many blocks hold."""
    return bisect.bisect_right(range(1, UNLIMITED), blocks, key=lambda tokens: blocks_needed(groups, tokens))
