"""The pool of KV blocks, which is also the prefix cache.

Each cached block has a name that is never used again. Its key is the name of the block before it, with its own tokens
and images. The dictionary compares whole keys, so a hit is exact whatever their hashes do.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from halimede.engine.sequence import Sequence
from halimede.engine.swap import HostSpace


class Hit(NamedTuple):
    key: Hashable
    name: int
    block: int | None  # None while it is in host space


class BlockPool:
    def __init__(self, size: int, block_size: int, host_blocks: int = 0) -> None:
        self.size = size
        self.block_size = block_size
        self.host = HostSpace(host_blocks)
        self.drafted: set[int] = set()  # full blocks whose tokens the draft model's cache holds too
        self._users: list[int] = []  # per block that was ever handed out; the rest have never touched memory
        self._free: list[int] = []
        self._evictable: OrderedDict[int, bool] = OrderedDict()  # block: may move to host space; oldest first
        self._by_key: dict[Hashable, Hit] = {}
        self._by_block: dict[int, Hit] = {}
        self._names = itertools.count()

    @property
    def cached(self) -> int:
        return len(self._evictable)

    @property
    def used(self) -> int:
        return len(self._users) - len(self._free) - len(self._evictable)

    @property
    def untouched(self) -> int:
        return self.size - len(self._users)

    def lookup(self, seq: Sequence) -> list[Hit]:
        """The sequence's leading blocks that need not be computed. Other threads may ask too."""
        hits: list[Hit] = []
        while (key := self.key_after(seq, hits)) is not None:
            hit = self._by_key.get(key)
            if hit is None:
                if (name := self.host.name(key)) is None:
                    break
                hit = Hit(key, name, None)
            hits.append(hit)
        return hits

    def key_after(self, seq: Sequence, hits: list[Hit]) -> Hashable:
        """The key of the block after `hits`, or None if the sequence must run it anyway for its logits."""
        scores = seq.prompt_scores
        reusable = len(seq.tokens) - 1 if scores is None else len(scores)
        if (len(hits) + 1) * self.block_size > reusable:
            return None
        return self._key(seq, len(hits), hits[-1].name if hits else seq.salt)

    def next_key(self, seq: Sequence) -> Hashable:
        """The key of the next block that a running sequence will add to the cache."""
        return self._key(seq, len(seq.prefixes), seq.prefixes[-1] if seq.prefixes else seq.salt)

    def fits(self, seq: Sequence, hits: list[Hit]) -> bool:
        shared = sum(hit.block is not None and self._users[hit.block] > 0 for hit in hits)
        return -(-len(seq.tokens) // self.block_size) - shared <= self.size - self.used

    def assign(self, seq: Sequence, hits: list[Hit]) -> None:
        """Give a sequence that `fits` its hits, and fresh blocks for the rest of its tokens."""
        slots = {}
        for hit in hits:  # all are pinned first, because taking a block may evict another
            if hit.block is None:
                slots[hit.name] = self.host.withdraw(hit.key)
            else:
                self._evictable.pop(hit.block, None)
                self._users[hit.block] += 1
        for key, name, block in hits:
            if block is None:
                block = self._take()
                self.host.restore(slots[name], block)
                self._by_key[key] = self._by_block[block] = Hit(key, name, block)
            seq.blocks.append(block)
            seq.prefixes.append(name)
        self.grow(seq, len(seq.tokens))

    def grow(self, seq: Sequence, tokens: int) -> bool:
        """Extend the sequence's block table to cover this many tokens, if the pool can."""
        missing = -(-tokens // self.block_size) - len(seq.blocks)
        if missing > self.size - self.used:
            return False
        seq.blocks.extend(self._take() for _ in range(missing))
        return True

    def publish(self, seq: Sequence, computed: int) -> None:
        """Add the sequence's full, computed blocks to the cache."""
        for index in range(len(seq.prefixes), computed // self.block_size):
            key = self.next_key(seq)
            hit = self._by_key.get(key)
            if hit is None:
                name = self.host.name(key)
                if name is None:
                    name = next(self._names)
                else:
                    self.host.discard(key)
                hit = self._by_key[key] = self._by_block[seq.blocks[index]] = Hit(key, name, seq.blocks[index])
            seq.prefixes.append(hit.name)

    def release(self, seq: Sequence, swap: bool = True) -> None:
        """Take back a sequence's blocks. Steps run in order, so this is safe while one that uses them is in flight."""
        for block in reversed(seq.blocks):  # the end of a prefix is evicted before its start
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._by_block:
                    self._evictable[block] = swap
                else:
                    self._free.append(block)
        seq.blocks, seq.prefixes = [], []

    def _take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif len(self._users) < self.size:
            block = len(self._users)
            self._users.append(0)
        else:
            block, swap = self._evictable.popitem(last=False)
            key, name, _ = self._by_block.pop(block)
            del self._by_key[key]
            if swap:
                self.host.store(key, name, block)
        self._users[block] = 1
        self.drafted.discard(block)
        return block

    def _key(self, seq: Sequence, index: int, parent: Hashable) -> Hashable:
        start, end = index * self.block_size, (index + 1) * self.block_size
        if not seq.media:
            return parent, *seq.tokens[start:end]
        images = [(item.start, item.end, item.digest) for item in seq.media if item.start < end and item.end > start]
        return parent, *seq.tokens[start:end], *images
