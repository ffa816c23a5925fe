"""The pool of cache blocks, which is also the prefix cache.

A sequence has a table of pages for each cache group. A page goes by the number of its first block. Once it is full it
is cached under a SHA-256 of the salt and all the tokens and images up to its end, which is the same on any server.
"""

from array import array
from collections import OrderedDict
from collections.abc import Container, Iterator
from hashlib import sha256

from halimede.engine.sequence import Sequence
from halimede.engine.swap import HostSpace, Key
from halimede.protocol.cache import CacheGroup, blocks_needed, first_columns, token_capacity

GONE = -1
"""In a table: a page that lies behind all that the sequence will read."""

Place = tuple[int, int]
"""Of a page in a sequence: its group, and its number in that group's table."""


class BlockPool:
    def __init__(self, size: int, block_size: int, groups: tuple[CacheGroup, ...], host_blocks: int = 0) -> None:
        self.size, self.block_size, self.groups = size, block_size, groups
        self.capacity = token_capacity(groups, size)
        self.host = HostSpace(host_blocks)
        self.drafted: set[int] = set()  # full blocks whose tokens the draft model's cache holds too
        self.cached = 0  # blocks that only the cache holds
        self.untouched = size  # blocks that have never taken memory
        self._stride = max(group.span for group in groups)  # a sequence can resume at multiples of this
        self._columns = first_columns(groups)
        self._free: list[int] = []
        self._blocks: dict[int, list[int]] = {}  # of each page
        self._users: dict[int, int] = {}  # of each page
        self._evictable: OrderedDict[int, bool] = OrderedDict()  # page: may move to host space; oldest first
        self._by_key: dict[Key, int] = {}
        self._keys: dict[int, Key] = {}

    @property
    def available(self) -> int:
        return len(self._free) + self.untouched + self.cached

    @property
    def used(self) -> int:
        return self.size - self.available

    def lookup(self, seq: Sequence, elsewhere: Container[Key] = ()) -> int:
        """How many of its tokens need not be computed, also with pages from `elsewhere`. Other threads may ask too."""

        def has(index: int, place: int) -> bool:
            return self._has(key := self._key(seq, index, place)) or key in elsewhere

        end = self._reusable(seq)
        for index, group in enumerate(self.groups):
            if not group.bounded:
                missing = (place for place in range(end // group.span) if not has(index, place))
                end = next(missing, end // group.span) * group.span
        bounded = [(index, group) for index, group in enumerate(self.groups) if group.bounded]
        for position in range(end - end % self._stride, 0, -self._stride):
            if all(has(index, place) for index, g in bounded for place in reversed(g.read_at(position))):
                return position
        return 0

    def lacking(self, seq: Sequence) -> list[Key]:
        """Of the pages that could take it further than `lookup` does."""
        cached, end = self.lookup(seq), self.resume_point(len(seq.tokens))
        places = [range(group.read_at(cached).start, end // group.span) for group in self.groups]
        keys = (self._key(seq, index, place) for index, own in enumerate(places) for place in own)
        return [key for key in keys if not self._has(key)]

    def next_hash(self, seq: Sequence, computed: int) -> bytes | None:
        """Of the next prefix that it could resume from, or None if it must run those tokens for their logits."""
        end = (computed // self._stride + 1) * self._stride
        return self._hash(seq, end) if end <= (len(seq.tokens) if seq.tables else self._reusable(seq)) else None

    def fits(self, seq: Sequence, cached: int) -> bool:
        pages = (self._by_key.get(key) for key in self._read_at(seq, cached))
        shared = sum(len(self._blocks[page]) for page in pages if page is not None and self._users[page])
        return blocks_needed(self.groups, len(seq.tokens)) - shared <= self.available

    def assign(self, seq: Sequence, cached: int) -> None:
        """Give a sequence that `fits` its cached pages, and fresh ones for the rest of its tokens.

        A bounded group gets only its next page, and grows as it goes.
        """
        hits, swapped = list(self._read_at(seq, cached)), {}
        for key in hits:  # all are pinned first, because taking a page may evict another
            if (page := self._by_key.get(key)) is None:
                swapped[key] = self.host.withdraw(key)
            else:
                self._pin(page)
        seq.tables, seq.published = [[GONE] * group.read_at(cached).start for group in self.groups], cached
        for key in hits:
            if key in swapped:
                self._by_key[key] = page = self._take(self.groups[key[0]].width)
                self._keys[page] = key
                self.host.restore(swapped[key], self._blocks[page])
            self._append(seq, key[0], self._by_key[key])
        for index, group in enumerate(self.groups):
            self._cover(seq, index, cached + 1 if group.bounded else len(seq.tokens))

    def room(self, seq: Sequence) -> int:
        """The positions that the sequence has pages for."""
        return min(len(table) * group.span for table, group in zip(seq.tables, self.groups, strict=True))

    def grow(self, seq: Sequence, tokens: int) -> bool:
        """Extend the sequence's tables to cover this many tokens, if the pool can."""
        tables = zip(seq.tables, self.groups, strict=True)
        if sum(max(group.covering(tokens) - len(table), 0) * group.width for table, group in tables) > self.available:
            return False
        for index in range(len(self.groups)):
            self._cover(seq, index, tokens)
        return True

    def publish(self, seq: Sequence, computed: int) -> None:
        """Add the sequence's full, computed pages to the cache."""
        for index, (table, group) in enumerate(zip(seq.tables, self.groups, strict=True)):
            for place in range(seq.published // group.span, computed // group.span):
                if (page := table[place]) != GONE:
                    self.cache(self._key(seq, index, place), page)
        seq.published = computed

    def trim(self, seq: Sequence, computed: int) -> None:
        """Take back the pages that the sequence will not read again, even if it resumes from its last full block."""
        for table, group in zip(seq.tables, self.groups, strict=True):
            first = end = group.read_at(computed - computed % self.block_size).start
            while first and table[first - 1] != GONE:
                first -= 1
            for place in range(first, end):
                self._unpin(table[place], swap=False)
                table[place] = GONE

    def release(self, seq: Sequence, swap: bool = True) -> None:
        """Take back a sequence's pages. Steps run in order, so this is safe while one that uses them is in flight."""
        for table in seq.tables:
            for page in reversed(table):  # the end of a prefix is evicted before its start
                if page != GONE:
                    self._unpin(page, swap)
        if self._stride > self.block_size:  # the last checkpoint left earlier, and the rest is of no use without it
            for key in self._read_at(seq, seq.published - seq.published % self._stride):
                if self.groups[key[0]].bounded and (page := self._by_key.get(key, GONE)) in self._evictable:
                    self._evictable[page] = swap
                    self._evictable.move_to_end(page)
        seq.tables, seq.unsent = [], []

    def resume_point(self, tokens: int) -> int:
        """The furthest that a prefix hit can take a prompt of this length."""
        return (tokens - 1) // self._stride * self._stride

    def lend(self, seq: Sequence, position: int) -> tuple[dict[Place, int], dict[Place, Key]]:
        """Of the pages that it needs to go on from here: those on the device, pinned, and the others' keys."""
        found, missing = {}, {}
        for index, group in enumerate(self.groups):
            for place in group.read_at(position):
                if (page := self._by_key.get(key := self._key(seq, index, place))) is None:
                    missing[index, place] = key
                else:
                    self._pin(page)
                    found[index, place] = page
        return found, missing

    def set_aside(self, group: int) -> int:
        """A pinned page that belongs to no sequence."""
        return self._take(self.groups[group].width)

    def blocks_of(self, page: int) -> list[int]:
        return self._blocks[page]

    def key_of(self, page: int) -> Key:
        return self._keys[page]

    def forget_cache(self) -> None:
        """Pages that are in use stay with their users."""
        for page in self._evictable:
            self._dissolve(page)
        self._by_key, self._keys, self.cached = {}, {}, 0
        self._evictable.clear()
        self.host.clear()

    def cache(self, key: Key, page: int) -> None:
        """Add a full page to the cache, unless another with its key is there."""
        if key not in self._by_key:
            self.host.discard(key)
            self._by_key[key], self._keys[page] = page, key

    def give_back(self, pages: dict[Place, int]) -> None:
        for place in sorted(pages, reverse=True):
            self._unpin(pages[place], swap=True)

    def _reusable(self, seq: Sequence) -> int:
        return len(seq.tokens) - 1 if seq.prompt_scores is None else len(seq.prompt_scores)

    def _read_at(self, seq: Sequence, position: int) -> Iterator[Key]:
        for index, group in enumerate(self.groups):
            for place in group.read_at(position):
                yield self._key(seq, index, place)

    def _has(self, key: Key) -> bool:
        return key in self._by_key or key in self.host

    def _cover(self, seq: Sequence, index: int, tokens: int) -> None:
        group = self.groups[index]
        for _ in range(group.covering(tokens) - len(seq.tables[index])):
            self._append(seq, index, self._take(group.width))

    def _append(self, seq: Sequence, index: int, page: int) -> None:
        column, row_length = self._columns[index] + len(seq.tables[index]), self.groups[index].pages
        for row, block in enumerate(self._blocks[page]):
            seq.unsent += column + row * row_length, block
        seq.tables[index].append(page)

    def _pin(self, page: int) -> None:
        if not self._users[page]:
            del self._evictable[page]
            self.cached -= len(self._blocks[page])
        self._users[page] += 1

    def _unpin(self, page: int, swap: bool) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._keys:
            self._evictable[page] = swap
            self.cached += len(self._blocks[page])
        else:
            self._dissolve(page)

    def _dissolve(self, page: int) -> None:
        del self._users[page]
        self.drafted.discard(page)
        self._free += self._blocks.pop(page)

    def _take(self, width: int) -> int:
        while len(self._free) < width:
            if self.untouched:
                self._free.append(self.size - self.untouched)
                self.untouched -= 1
                continue
            page, swap = self._evictable.popitem(last=False)
            del self._by_key[key := self._keys.pop(page)]
            if swap:
                self.host.store(key, self._blocks[page])
            self.cached -= len(self._blocks[page])
            self._dissolve(page)
        blocks = self._free[-width:]
        del self._free[-width:]
        self._blocks[blocks[0]], self._users[blocks[0]] = blocks, 1
        return blocks[0]

    def _key(self, seq: Sequence, index: int, place: int) -> Key:
        return index, self._hash(seq, (place + 1) * self.groups[index].span)

    def _hash(self, seq: Sequence, tokens: int) -> bytes:
        hashes, size = seq.hashes, self.block_size
        while (count := len(hashes)) < tokens // size:
            start, end = count * size, (count + 1) * size
            before = hashes[count - 1] if count else sha256(repr(seq.salt).encode()).digest()
            text = before + array("i", seq.tokens[start:end]).tobytes()
            if images := [(m.start, m.end, m.digest) for m in seq.media if m.start < end and m.end > start]:
                text += repr(images).encode()
            hashes[count : count + 1] = [sha256(text).digest()]  # another thread may have got here first
        return hashes[tokens // size - 1]
