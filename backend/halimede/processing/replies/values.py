"""One argument's value, as models write it: in JSON, Python or Gemma's notation, or bare with a type in the schema."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any

from halimede.processing.replies.reader import Reader, Reading, Sink
from halimede.processing.schemas import type_name

GEMMA_QUOTE = '<|"|>'

_INSIDE, _OUTSIDE = re.compile(r"[\w\s,:.+$-]*"), re.compile(r"[\w.+-]*")  # of brackets
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}
_CONSTANTS = {"true": True, "false": False, "null": None}
_GEMMA_PART = re.compile(r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|([\w.+$-]+)(\s*:)?', re.DOTALL)
_FAILURES = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def scan(reader: Reader, sink: Sink, quotes: Sequence[str] = ('"',)) -> Reading[bool]:
    """Pass on one value, up to its closing bracket or quote. False if the text ends first, or is no value.

    Raw line breaks in strings, which models do write, are escaped.
    """
    depth, openers = 0, [re.escape(quote) for quote in quotes]
    while True:
        yield from reader.run(_INSIDE if depth else _OUTSIDE, sink)
        character = yield from reader.peek()
        if character in ("{", "[", "(") or (depth and character in ("}", "]", ")")):
            depth += 1 if character in "{[(" else -1
            sink(reader.take())
        elif opened := (yield from reader.first(openers)):
            sink(quotes[opened[0]])
            if not (yield from _string(reader, sink, quotes[opened[0]])):
                return False
        else:
            return not depth and bool(character)
        if not depth:
            return True


def _string(reader: Reader, sink: Sink, quote: str) -> Reading[bool]:
    raw = quote == GEMMA_QUOTE
    marks = [re.escape(quote)] if raw else [re.escape(quote), r"(?s)\\."]
    inside = sink if raw else lambda text: sink(text.translate(_CONTROLS))
    while found := (yield from reader.until(marks, quote[0] + "\\", inside)):
        sink(found[1][0])
        if found[0] == 0:
            return True
    return False


def from_json(text: str) -> Any:
    """Like the other readers here, it raises ValueError and nothing else."""
    try:
        return json.loads(text, parse_constant=int)  # which refuses NaN
    except RecursionError:
        raise ValueError("too deep") from None


def python_as_json(text: str) -> str:
    """Models mix JSON and Python freely. JSON stays as it was written, so no number loses digits."""
    try:
        from_json(text)
        return text.strip()
    except ValueError:
        pass
    try:
        return to_json(ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), mode="eval"))))
    except _FAILURES:
        raise ValueError("not a literal") from None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def gemma_as_json(text: str) -> str:
    def as_json(part: re.Match[str]) -> str:
        return to_json(part[1]) if part[1] is not None else to_json(part[2]) + ":" if part[3] else part[0]

    from_json(text := _GEMMA_PART.sub(as_json, text))
    return text


def bare_as_json(text: str, types: frozenset[str], quoted: bool) -> str:
    """Text is a string unless it spells a value of one of `types`. With `quoted`, strings may come as JSON too."""
    try:
        written = python_as_json(text.strip().lower() if text.strip().lower() in _CONSTANTS else text)
        kind = type_name(from_json(written))
    except ValueError:
        return to_json(text)
    fits = kind in types or "string" not in types or (kind == "integer" and "number" in types)
    return written if (quoted if kind == "string" else fits or quoted) else to_json(text)


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    except RecursionError:
        raise ValueError("too deep") from None


def to_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{to_gemma(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)
