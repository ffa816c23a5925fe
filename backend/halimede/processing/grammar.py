"""Structured output: llguidance compiles a grammar, and masks each step's tokens."""

import re
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from halimede.processing import schemas
from halimede.processing.lark import Lark, Specials
from halimede.processing.tokenizer import Tokenizer
from halimede.protocol.errors import InvalidRequest

# llguidance's own limits, which bound the time of a compilation and of a mask. docs/limits.md explains them.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_lexer_states=250_000,
    max_grammar_size=500_000,
)


_COMPILATION_IN_TOKENS = 30  # a grammar's compilation takes about as long as this many of its tokens


class _Cost:
    """The mean time that a token has taken under one grammar, over all the outputs that follow it."""

    def __init__(self, guess: float) -> None:
        self.seconds, self._tokens = guess, 16

    def add(self, seconds: float) -> None:
        self._tokens = min(self._tokens + 1, 1024)
        self.seconds += (seconds - self.seconds) / self._tokens


class GrammarConstraint:
    """The `Constraint` that follows one output through a grammar."""

    def __init__(self, matcher: LLMatcher, mask_bytes: int, field: str, cost: _Cost, mask: bytes | None = None) -> None:
        self._matcher, self._mask_bytes, self._field, self._cost = matcher, mask_bytes, field, cost
        self._mask, self._mask_seconds = mask, 0.0  # for the next token

    @property
    def cost(self) -> float:
        return self._cost.seconds

    def mask(self) -> bytes:
        if self._mask is None:
            began = time.thread_time()
            mask = self._matcher.compute_bitmask()
            self._mask_seconds = time.thread_time() - began
            self._check()
            self._mask = mask[: self._mask_bytes]
        return self._mask

    def advance(self, token: int) -> None:
        began = time.thread_time()
        self._matcher.consume_token(token)
        self._cost.add(self._mask_seconds + time.thread_time() - began)
        self._mask, self._mask_seconds = None, 0.0
        self._check()

    def fork(self, field: str | None = None) -> "GrammarConstraint":
        return GrammarConstraint(
            self._matcher.deep_copy(), self._mask_bytes, field or self._field, self._cost, self._mask
        )

    def _check(self) -> None:
        if self._matcher.is_error():
            lines = self._matcher.get_error().partition("<state>")[0].splitlines()
            cause = " ".join(line.strip() for line in lines if "|" not in line[:8])  # less the quoted grammar
            if "symbols.len()" in cause:
                cause = "its grammar has more than 65,525 symbols"
            if "oneOf" in cause:  # llguidance advises an option of its own, which would let invalid output through
                cause = "the branches of a oneOf may overlap; give each a required tag of its own, or use anyOf"
            raise InvalidRequest(self._field, f"cannot be enforced: {cause:.300}")


class _Entry:
    """One grammar. Whoever holds the lock compiles it or copies it, since a matcher is not for two threads at once."""

    def __init__(self, lark: str) -> None:
        self.lock = threading.Lock()
        self.start: GrammarConstraint | None = None


class Grammars:
    """Compiles grammars for one model, and keeps the latest. A slow one holds up only the requests that use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = list(end_tokens)
        self._trie: LLTokenizer | None = None
        self._specials: Specials | None = None
        self._trie_lock = threading.Lock()
        self._entry = lru_cache(maxsize=32)(_Entry)

    def write(self, start: Callable[[Lark], str], field: str) -> str:
        """The source of a grammar, given a function that writes its start rule."""
        trie = self._need_trie(field)
        if self._specials is None:
            added = self._tokenizer.added_tokens.items()
            ids = {text: token for token, text in added if token < self._vocab_size and trie.is_special_token(token)}
            pattern = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")
            self._specials = Specials(ids, pattern, frozenset(self._end_tokens))
        lark = Lark(self._specials, field)
        try:
            return lark.source(start(lark))
        except schemas.Unenforceable as error:
            raise InvalidRequest(field, f"cannot be enforced: {error}") from None

    def constraint(self, lark: str, field: str) -> GrammarConstraint:
        entry = self._entry(lark)
        with entry.lock:
            entry.start = entry.start or self._compile(lark, field)
            return entry.start.fork(field)

    def _compile(self, lark: str, field: str) -> GrammarConstraint:
        trie, began = self._need_trie(field), time.thread_time()
        matcher = LLMatcher(trie, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_PARSER_LIMITS)
        cost = _Cost((time.thread_time() - began) / _COMPILATION_IN_TOKENS)
        start = GrammarConstraint(matcher, (self._vocab_size + 7) // 8, field, cost)
        start.mask()  # a grammar that nothing matches fails here, before any work
        return start

    def _need_trie(self, field: str) -> LLTokenizer:
        if not self._end_tokens:
            raise InvalidRequest(field, "needs an end token, and the model has none")
        with self._trie_lock:
            if self._trie is None:
                size = max(self._vocab_size, self._tokenizer.size)
                try:
                    self._trie = LLTokenizer(self._tokenizer.backend.to_str(), n_vocab=size, eos_token=self._end_tokens)
                except ValueError as error:
                    raise InvalidRequest(field, f"llguidance cannot read this model's tokenizer: {error}") from None
            return self._trie
