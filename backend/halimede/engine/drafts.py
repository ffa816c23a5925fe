"""Speculation: proposes a sequence's next tokens from what followed the same n-gram earlier in its context.

The runner draws each position as it would have anyway, and keeps a draft token only if the two agree. So drafts
change the speed and never the output.
"""

from halimede.engine.sequence import Sequence

NGRAMS = (4, 3, 2)
PRIORS = (0.0, 0.0, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.9)  # that a match goes on, by its length so far
LEARNING_RATE = 0.1
FREE_ROW_COST = 0.5  # of any other row: it still pays for its attention, its draw and its bookkeeping


class NgramProposer:
    """Follows one sequence's tokens, and learns how often its matches go on, whether or not they were tried."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}  # n-gram: the position after its latest occurrence
        self._seen = 0
        self._source = 0  # the position that the next token is copied from
        self._length = 0  # tokens before `_source` that equal the last tokens
        self._chances = list(PRIORS)

    def propose(self, tokens: list[int], count: int) -> list[tuple[int, float]]:
        """Up to `count` tokens, each with the chance that it is right along with all before it."""
        self._catch_up(tokens)
        if not self._length:
            return []
        draft_tokens, chance, period = [], 1.0, len(tokens) - self._source
        for offset in range(count):
            chance *= self._chances[min(self._length + offset, len(PRIORS) - 1)]
            draft_tokens.append((tokens[self._source + offset % period], chance))
        return draft_tokens

    def _catch_up(self, tokens: list[int]) -> None:
        end = len(tokens)
        for position in range(self._seen, end):
            if not self._length:
                break
            right = tokens[position] == tokens[self._source]
            kind = min(self._length, len(PRIORS) - 1)
            self._chances[kind] += LEARNING_RATE * (right - self._chances[kind])
            self._source, self._length = self._source + 1, self._length + 1 if right else 0
        for size in NGRAMS:
            first = max(self._seen, size)
            ngrams = zip(*(tokens[first - size + offset : end] for offset in range(size)), strict=False)
            self._follows.update(zip(ngrams, range(first, end), strict=False))
        self._seen = end
        for size in NGRAMS:
            if size > self._length and (source := self._follows.get(tuple(tokens[-size:]))):
                while size < min(source, len(PRIORS)) and tokens[source - size - 1] == tokens[end - size - 1]:
                    size += 1
                self._source, self._length = source, size


class Drafter:
    """Spends a step's spare rows on the likeliest draft tokens, while each promises more tokens than it costs time."""

    def __init__(self, max_tokens: int, free_rows: int) -> None:
        self._max_tokens = max_tokens
        self._free_rows = free_rows
        self._proposers: dict[int, NgramProposer] = {}

    def pays(self, rows: int) -> bool:
        """Past the free rows, a draft token costs as much as a token that is certain."""
        return self._max_tokens > 0 and rows < self._free_rows

    def draft(self, seqs: list[Sequence], spare: int) -> dict[Sequence, list[int]]:
        """At most `spare` tokens in all, for a step in which each of `seqs` runs one token."""
        offers = []
        for seq in seqs:
            if seq.constraint is None:
                proposer = self._proposers.get(seq.id) or self._proposers.setdefault(seq.id, NgramProposer())
                count = min(self._max_tokens, seq.limit - len(seq.tokens) - 1)
                offers += [(chance, token, seq) for token, chance in proposer.propose(seq.tokens, count)]
        offers.sort(key=lambda offer: -offer[0])  # stable, so each sequence's draft tokens stay in order

        drafts: dict[Sequence, list[int]] = {}
        rows, expected = len(seqs), float(len(seqs))
        for chance, token, seq in offers[:spare]:
            if (expected + chance) / self._cost(rows + 1) <= expected / self._cost(rows):
                break
            drafts.setdefault(seq, []).append(token)
            rows, expected = rows + 1, expected + chance
        return drafts

    def forget(self, seq: Sequence) -> None:
        self._proposers.pop(seq.id, None)

    def _cost(self, rows: int) -> float:
        """The time of a step, in steps of one row."""
        free = min(rows, self._free_rows)
        return 1 + (FREE_ROW_COST * (free - 1) + rows - free) / self._free_rows
