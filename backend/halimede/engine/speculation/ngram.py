"""Proposes a sequence's next tokens from what followed the same n-gram earlier in its context."""

from halimede.engine.sequence import Sequence
from halimede.engine.speculation.costs import Prices
from halimede.engine.speculation.draft import Draft

PRIORS = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.9)  # that a match goes on, by its length so far
LEARNING_RATE = 0.1


class NgramProposer:
    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = sorted({shortest, (shortest + longest) // 2, longest}, reverse=True)
        self._matchers: dict[int, _Matcher] = {}

    def propose(self, drafts: list[Draft], prices: Prices) -> None:
        for draft in drafts:
            seq = draft.seq
            matcher = self._matchers.get(seq.id) or self._matchers.setdefault(seq.id, _Matcher(self._sizes))
            for token, chance in matcher.continuation(seq.tokens, draft.room):
                if not draft.add(token, chance):
                    break

    def forget(self, seq: Sequence) -> None:
        self._matchers.pop(seq.id, None)


class _Matcher:
    """Follows one sequence's tokens, and learns how often its matches go on, whether or not they were tried."""

    def __init__(self, sizes: list[int]) -> None:
        self._sizes = sizes
        self._follows: dict[tuple[int, ...], int] = {}  # n-gram: the position after its latest occurrence
        self._seen = 0
        self._source = 0  # the position that the next token is copied from
        self._length = 0  # tokens before `_source` that equal the last tokens
        self._chances = list(PRIORS)

    def continuation(self, tokens: list[int], count: int) -> list[tuple[int, float]]:
        """Up to `count` tokens, each with the chance that it is right if those before it are."""
        self._catch_up(tokens)
        period, last = len(tokens) - self._source, len(PRIORS) - 1
        return [
            (tokens[self._source + offset % period], self._chances[min(self._length + offset, last)])
            for offset in range(count if self._length else 0)
        ]

    def _catch_up(self, tokens: list[int]) -> None:
        end = len(tokens)
        for position in range(self._seen, end):
            if not self._length:
                break
            right = tokens[position] == tokens[self._source]
            kind = min(self._length, len(PRIORS) - 1)
            self._chances[kind] += LEARNING_RATE * (right - self._chances[kind])
            self._source, self._length = self._source + 1, self._length + 1 if right else 0
        for size in self._sizes:
            first = max(self._seen, size)
            ngrams = zip(*(tokens[first - size + offset : end] for offset in range(size)), strict=False)
            self._follows.update(zip(ngrams, range(first, end), strict=False))
        self._seen = end
        for size in self._sizes:
            if size > self._length and (source := self._follows.get(tuple(tokens[-size:]))):
                while size < min(source, len(PRIORS)) and tokens[source - size - 1] == tokens[end - size - 1]:
                    size += 1
                self._source, self._length = source, size
