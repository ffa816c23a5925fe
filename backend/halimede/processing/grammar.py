"""Structured output: schemas, patterns and choices become Lark grammars, and llguidance masks each step's tokens."""

import json
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from halimede.processing.tokenizer import Tokenizer
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import StructuredOutputs
from halimede.protocol.schema import read_object

MAX_SCHEMA_CHARACTERS = 100_000  # also of a pattern, and of all choices together
MAX_SCHEMA_DEPTH = 64  # levels of JSON nesting
MAX_TOOL_SCHEMA_CHARACTERS = 500_000  # of all of a request's enforced tools together

# llguidance's own limits, which bound the time of a compilation and of a mask. docs/limits.md explains them.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=200_000,
    step_max_items=50_000,
    max_lexer_states=250_000,
    max_grammar_size=500_000,
)

# With free whitespace a model can write it for ever and never close the value.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance's dates allow 29 February in any year.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"


def shape_rule(shape: StructuredOutputs, field: str = "structured_outputs") -> str:
    """The right-hand side of a Lark rule that matches this shape."""
    if shape.regex is not None:
        _check_size([shape.regex], field)
        grammar = LLMatcher.grammar_from_regex(shape.regex)
        return json.loads(grammar)["grammars"][0]["lark_grammar"].removeprefix("start:")
    if shape.choice is not None:
        _check_size(shape.choice, field)
        return " | ".join(map(literal, shape.choice))
    schema = {"type": "object"} if shape.json_schema is None else shape.json_schema
    return schema_rule(read_object(schema, field) if isinstance(schema, str) else schema, field)


def schema_rule(schema: dict[str, Any], field: str) -> str:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InvalidRequest(field, f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    try:
        own = _compact(schema)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(field, f"the schema is not JSON: {error}") from None
    _check_size([own], field)
    return "%json " + _compact(_with_real_days(schema) | {"x-guidance": _JSON_STYLE})


def check_tool_schemas(schemas: Iterable[Any]) -> None:
    """Each has been through `schema_rule`."""
    _check_size(map(_compact, schemas), "tools", MAX_TOOL_SCHEMA_CHARACTERS)


def _compact(schema: Any) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _with_real_days(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_real_days(child) for child in node]
    if not isinstance(node, dict):
        return node
    node = {key: value if key in ("const", "enum") else _with_real_days(value) for key, value in node.items()}
    return {"pattern": _REAL_DAY} | node if node.get("format") in ("date", "date-time") else node


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _check_size(texts: Iterable[str], field: str, limit: int = MAX_SCHEMA_CHARACTERS) -> None:
    """Limits count what the user wrote, never the grammar that it becomes."""
    if (size := sum(map(len, texts))) > limit:
        raise InvalidRequest(field, f"is {size} characters long, and the limit is {limit}")


class GrammarConstraint:
    """The `Constraint` that follows one output through a grammar."""

    def __init__(self, matcher: LLMatcher, mask_bytes: int, field: str) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes
        self._field = field

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask[: self._mask_bytes]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def fork(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._mask_bytes, self._field)

    def _check(self) -> None:
        if self._matcher.is_error():
            lines = self._matcher.get_error().partition("<state>")[0].splitlines()
            cause = " ".join(line.strip() for line in lines if "|" not in line[:8])  # less the quoted grammar
            raise InvalidRequest(self._field, f"cannot be enforced: {cause:.300}")


class _Entry:
    """One grammar. Whoever holds the lock compiles it or copies it, since a matcher is not for two threads at once."""

    def __init__(self, lark: str) -> None:
        self.lock = threading.Lock()
        self.matcher: LLMatcher | None = None


class Grammars:
    """Compiles grammars for one model, and keeps the latest. A slow one holds up only the requests that use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = list(end_tokens)
        self._trie: LLTokenizer | None = None
        self._trie_lock = threading.Lock()
        self._entry = lru_cache(maxsize=32)(_Entry)

    def constraint(self, lark: str, field: str) -> GrammarConstraint:
        entry = self._entry(lark)
        with entry.lock:
            entry.matcher = entry.matcher or self._compile(lark, field)
            return GrammarConstraint(entry.matcher.deep_copy(), (self._vocab_size + 7) // 8, field)

    def _compile(self, lark: str, field: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._need_trie(field), grammar, log_level=0, limits=_PARSER_LIMITS)
        GrammarConstraint(matcher, 0, field).mask()  # a grammar that nothing matches fails here, before any work
        return matcher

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
