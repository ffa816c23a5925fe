"""A sequence's draft for one step, and the interface of those who propose its tokens."""

from typing import Protocol

from halimede.engine.sequence import Sequence
from halimede.engine.speculation.costs import Prices
from halimede.protocol.request import Constraint


class Draft:
    """It takes no token that the sequence could not go on from: an end token, or one that its grammar forbids."""

    __slots__ = ("_fork", "chances", "masks", "room", "seq", "tokens")

    def __init__(self, seq: Sequence, room: int) -> None:
        self.seq, self.room = seq, room
        self.tokens: list[int] = []
        self.chances: list[float] = []  # that each token is right, along with all before it
        self.masks: list[bytes] = []  # under a grammar: for each token's position, and for the one after the last
        self._fork: Constraint | None = None

    def chance(self, count: int) -> float:
        """That the first `count` tokens are all right."""
        return self.chances[count - 1] if count else 1.0

    def add(self, token: int, chance: float) -> bool:
        """`chance` is the token's own, given those before it. False if the token is not taken."""
        if len(self.tokens) >= self.room or token < 0 or token in self.seq.ends:
            return False
        if self.seq.constraint and not self._follow(token):
            return False
        self.chances.append(chance * self.chance(len(self.tokens)))
        self.tokens.append(token)
        return True

    def cut(self, count: int) -> None:
        if count < len(self.tokens):
            del self.tokens[count:], self.chances[count:], self.masks[count + 1 :]
            self._fork = None

    def next_mask(self) -> bytes:
        """Empty if the grammar fails. The step then meets that failure itself, and reports it."""
        if not self.masks and self.seq.constraint:
            try:
                self._fork = self.seq.constraint.fork()
                self.masks.append(self._fork.mask())
            except Exception:
                self.masks.append(b"")
        return self.masks[-1]

    def _follow(self, token: int) -> bool:
        mask = self.next_mask()
        if token >= 8 * len(mask) or not mask[token // 8] >> token % 8 & 1:
            return False
        assert self.seq.constraint
        fork, self._fork = self._fork, None
        try:
            for each in [token] if fork else [*self.tokens, token]:
                fork = fork or self.seq.constraint.fork()
                fork.advance(each)
            assert fork
            self.masks.append(fork.mask())
        except Exception:  # a guess must not fail a request that would never have gone that way
            return False
        self._fork = fork
        return True


class Proposer(Protocol):
    def propose(self, drafts: list[Draft], prices: Prices) -> None:
        """Add tokens to the drafts of a step's sequences. Those of an earlier proposer may be cut, and replaced."""

    def forget(self, seq: Sequence) -> None:
        """The sequence has ended."""
