"""Writes grammars in llguidance's Lark dialect, from schemas, patterns, choices and markers."""

import json
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from halimede.processing import wide_objects
from halimede.processing.enforcement import enforceable
from halimede.processing.in_string import in_json_string
from halimede.processing.wide_objects import quoted
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import StructuredOutputs
from halimede.protocol.schema import GRAMMAR_KEYWORD
from halimede.protocol.validation import read_object

MAX_SCHEMA_CHARACTERS = 100_000  # also of a pattern, and of all choices together
MAX_SCHEMA_DEPTH = 64  # levels of JSON nesting
MAX_TOOL_SCHEMA_CHARACTERS = 500_000  # of all of a request's enforced tools together

# With free whitespace a model can write it for ever and never close the value.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_ANY = "(?s:.*)"


class Lark:
    """A grammar that is being written. Each method gives an expression, to be used in a later rule.

    To llguidance a special token is no text, so no pattern matches it. `specials` are those of the model.
    """

    def __init__(self, specials: "Specials", field: str) -> None:
        self._specials, self._field = specials, field
        self._rules: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}

    def source(self, start: str) -> str:
        rules = (f"{name}{kind}: {body}" for (body, kind), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules, *(f"{name}: {body}" for body, name in self._terminals.items())])

    def rule(self, body: str, kind: str = "") -> str:
        return self._rules.setdefault((body, kind), f"r{len(self._rules)}")

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def shape(self, shape: StructuredOutputs) -> str:
        if shape.regex is not None:
            _check_size([shape.regex], self._field)
            grammar = json.loads(LLMatcher.grammar_from_regex(_ascii_digits(shape.regex)))
            return self.rule(grammar["grammars"][0]["lark_grammar"].removeprefix("start:"))
        if shape.choice is not None:
            _check_size(shape.choice, self._field)
            return self.rule(" | ".join(map(quoted, shape.choice)))
        if shape.grammar is not None:
            _check_size([shape.grammar], self._field)
            return self.rule(f"%lark {{\n{_ascii_digits(_as_lark(shape.grammar, self._field))}\n}}")
        given = {"type": "object"} if shape.json_schema is None else shape.json_schema
        schema = read_object(given, self._field) if isinstance(given, str) else given
        check_schemas([schema], self._field)
        return self.json(schema)

    def json(self, schema: Any) -> str:
        """The schema has been through `check_schemas`."""
        if rule := self._text_under_a_grammar(schema):
            return rule
        rewritten = enforceable(schema) if isinstance(schema, dict) else schema
        whole = rewritten if isinstance(rewritten, dict) else {"allOf": [rewritten]}
        return wide_objects.write(whole, self, self._json_by_llguidance)

    def _text_under_a_grammar(self, schema: Any) -> str | None:
        """A string with that keyword, or an object whose only property is one."""
        if not isinstance(schema, dict):
            return None
        if isinstance(grammar := schema.get(GRAMMAR_KEYWORD), str):
            escaped = _ascii_digits(in_json_string(_as_lark(grammar, self._field)))
            inner = self.rule(f"%lark {{\n{escaped}\n}}")
            return self.rule(rf'"\"" {inner} "\""')
        if isinstance(properties := schema.get("properties"), dict) and len(properties) == 1:
            ((key, own),) = properties.items()
            if isinstance(own, dict) and GRAMMAR_KEYWORD in own and (value := self._text_under_a_grammar(own)):
                return self.rule(f'{quoted("{" + json.dumps(key) + ": ")} {value} "}}"')
        return None

    def _json_by_llguidance(self, schema: Any) -> str:
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self.rule("%json " + _compact(whole | {"x-guidance": _JSON_STYLE}))

    def pieces(self, text: str) -> list[str]:
        """Text and special tokens in turn, beginning with text."""
        return self._specials.pattern.split(text)

    def literal(self, text: str) -> str:
        """An end token is left out, since any may follow where the grammar ends."""
        ids, parts = self._specials.ids, []
        for place, piece in enumerate(self.pieces(text)):
            if piece and not (place % 2 and ids[piece] in self._specials.ends):
                parts.append(f"<[{ids[piece]}]>" if place % 2 else quoted(piece))
        return " ".join(parts) or '""'

    def opening(self, marker: str) -> str:
        """A marker that starts the reply. Once it is written, the reply is no longer taken for free text."""
        if len(self.pieces(marker)) > 1:
            return rf"/\n/? {self.literal(marker)}"
        return self.rule(rf"/\n?/ {quoted(marker)}", "[lazy]")

    def text(self, without: str = "", not_from: str = "") -> str:
        """Any text, less that which holds the marker `without`, or whose first character is `not_from`."""
        words, special = self._words(without), self._special(without)
        if not_from:
            return rf"/\s*[^\s\{not_from}]{_ANY}/ ({special} {words}?)*"
        return f"{words}? ({special} {words}?)*"

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first `marker`."""
        lead, *rest = self.pieces(marker)
        earlier = f"({self._words(marker)}? {self._special(marker)})*"
        if not rest:
            return f"{earlier} {self.rule(f'/{_ANY}/ {quoted(marker)}', '[lazy]')}"
        last = f"/{_ANY}{_escaped(lead)}/" if lead else self._words(marker) + "?"
        return f"{earlier} {last} {self.literal(''.join(rest))}"

    def _words(self, without: str) -> str:
        body = "/(?s:.+)/" + (f" & ~/{_ANY}{_escaped(without)}{_ANY}/" if without else "")
        return self.terminal(body)

    def _special(self, without: str) -> str:
        barred = self._specials.ends | {self._specials.ids[piece] for piece in self.pieces(without)[1::2]}
        tokens = sorted(set(self._specials.ids.values()) - barred)
        runs = ([token for _, token in run] for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0]))
        return self.rule(f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if tokens else '""')


class Specials(NamedTuple):
    ids: dict[str, int]  # by text
    pattern: re.Pattern[str]  # any of them, in a group
    ends: frozenset[int]


def _ascii_digits(pattern: str) -> str:
    return re.sub(r"(?s)\\.", lambda found: {r"\d": "[0-9]", r"\D": "[^0-9]"}.get(found[0], found[0]), pattern)


def _as_lark(grammar: str, field: str) -> str:
    """vLLM takes both GBNF and Lark."""
    try:
        lark = gbnf_to_lark(grammar) if re.search(r"(?m)^[ \t]*[\w-]+\s*::=", grammar) else grammar
    except Exception as error:  # the converter raises the bare type, and recurses
        raise InvalidRequest(field, f"is not valid GBNF: {error!s:.300}") from None
    return re.sub(r"(?m)^%llguidance \{\}$", "", lark)


def check_schemas(given: Iterable[dict[str, Any]], field: str) -> None:
    """The limits on the depth and size of each, and on the size of all."""
    texts = []
    for schema in given:
        level: list[Any] = [schema]
        for _ in range(MAX_SCHEMA_DEPTH):
            children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
            level = [child for child in children if isinstance(child, dict | list)]
        if level:
            raise InvalidRequest(field, f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
        try:
            texts.append(_compact(schema))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(field, f"the schema is not JSON: {error}") from None
        _check_size(texts[-1:], field)
    _check_size(texts, field, MAX_TOOL_SCHEMA_CHARACTERS)


def _compact(schema: Any) -> str:
    return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _escaped(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _check_size(texts: Iterable[str], field: str, limit: int = MAX_SCHEMA_CHARACTERS) -> None:
    """Limits count what the user wrote, never the grammar that it becomes."""
    if (size := sum(map(len, texts))) > limit:
        raise InvalidRequest(field, f"is {size} characters long, and the limit is {limit}")
