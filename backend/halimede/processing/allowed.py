"""`allowed_token_ids`, as a constraint."""

import numpy as np

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.request import Constraint


def token_mask(tokens: list[int], vocab_size: int) -> bytes:
    if (highest := max(tokens)) >= vocab_size:
        problem = f"token id {highest} is outside the vocabulary (0 to {vocab_size - 1})"
        raise InvalidRequest("allowed_token_ids", problem)
    allowed = np.zeros(vocab_size, bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little").tobytes()


class AllowedTokens:
    """It adds to a grammar's, if there is one."""

    def __init__(self, allowed: bytes, grammar: Constraint | None) -> None:
        self._allowed, self._grammar = allowed, grammar

    @property
    def cost(self) -> float:
        return self._grammar.cost if self._grammar else 0.0

    def mask(self) -> bytes:
        if self._grammar is None:
            return self._allowed
        both = int.from_bytes(self._allowed, "little") & int.from_bytes(self._grammar.mask(), "little")
        if not both:
            raise InvalidRequest("allowed_token_ids", "has no token with which the output's format can go on")
        return both.to_bytes(len(self._allowed), "little")

    def advance(self, token: int) -> None:
        if self._grammar:
            self._grammar.advance(token)

    def fork(self) -> "AllowedTokens":
        return AllowedTokens(self._allowed, self._grammar and self._grammar.fork())
