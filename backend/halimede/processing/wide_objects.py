"""Grammars for JSON objects that have hundreds of optional properties.

llguidance makes each property that may come next an alternative of its own, and its work for one token grows with the
square of their number. Here the names form a trie, so only a few alternatives are open at a time. The language is the
same, but for further properties, which are left out.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from halimede.processing import schemas
from halimede.processing.schemas import Schema

WIDE = 200  # optional properties in one object
_MOST_COPIED_CHARACTERS = 2_000_000  # each distinct part that has a reference needs a copy of the whole schema
_MOST_RULES = 20_000  # each takes up to three of the 65,525 symbols that llguidance has room for
_DEFINITIONS = {"$defs", "definitions"}


class Rules(Protocol):
    def rule(self, body: str) -> str:
        """Its name."""

    def terminal(self, body: str) -> str: ...


class _TooLarge(Exception):
    pass


def write(root: Schema, rules: Rules, plain: Callable[[Any], str]) -> str:
    """A rule for the schema. `plain` gives llguidance's own, which serves every part that holds no wide object."""
    wide = {id(node) for node in schemas.nodes(root) if _is_wide(node)}
    try:
        return _Writer(root, wide, rules, plain).value(root) if wide else plain(root)
    except (_TooLarge, RecursionError):
        return plain(root)


def _is_wide(node: Schema) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    return isinstance(properties, dict) and isinstance(required, list) and len(properties) - len(required) > WIDE


@dataclass(frozen=True)
class _Trie:
    """It is never changed, so the tries of all the places in an object share most of their nodes."""

    rule: str
    edges: dict[str, tuple[str, "_Trie"]] = field(default_factory=dict)  # by the first character of their text


class _Writer:
    def __init__(self, root: Schema, wide: set[int], rules: Rules, plain: Callable[[Any], str]) -> None:
        self._root, self._wide, self._rules, self._plain = root, wide, rules, plain
        self._written: dict[int, str | None] = {}  # by a node's id; None if llguidance is to take the node whole
        self._parts: dict[str, str] = {}  # llguidance's rules, by their schema's text
        self._rules_left = _MOST_RULES
        self._copies_left = _MOST_COPIED_CHARACTERS // len(json.dumps(root))

    def value(self, node: Any) -> str:
        return self._own(node) or self._part(node)

    def _own(self, node: Any) -> str | None:
        """A rule that is written here, if the node leads to a wide object through plain arrays, objects and unions."""
        node = schemas.resolved(node, self._root)
        if not isinstance(node, dict):
            return None
        if id(node) not in self._written:
            self._written[id(node)] = None  # for a reference back to it
            self._written[id(node)] = self._container(node)
        return self._written[id(node)]

    def _container(self, node: Schema) -> str | None:
        keys, kind = schemas.keywords(node) - _DEFINITIONS, node.get("type")
        if keys == {"anyOf"} and isinstance(node["anyOf"], list) and any(map(self._own, node["anyOf"])):
            return self._rules.rule(" | ".join(map(self.value, node["anyOf"])))
        if keys == {"type", "items"} and kind == "array" and (item := self._own(node["items"])):
            return self._rules.rule(f'"[" ({item} (", " {item})*)? "]"')
        properties, required = node.get("properties"), node.get("required", [])
        if kind != "object" or keys - {"type", "properties", "required", "additionalProperties"}:
            return None
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return None
        if not all(isinstance(name, str) and properties.get(name, False) is not False for name in required):
            return None
        if id(node) in self._wide or any(map(self._own, properties.values())):
            return self._object(properties, set(required))
        return None

    def _object(self, properties: Schema, required: set[str]) -> str:
        """From the last property back. `names` are those that may come next: all up to the first required one."""
        names, may_close = _Trie(""), True
        for name, schema in reversed(properties.items()):
            if schema is not False:
                member = self._rule(self._members(names, may_close, self.value(schema), ", "))
                if name in required:
                    names, may_close = _Trie(""), False
                names = self._with(names, json.dumps(name, ensure_ascii=False) + ": ", _Trie(member))
        return self._rule(self._members(names, may_close, self._text("{"), ""))

    def _members(self, names: _Trie, may_close: bool, before: str, separator: str) -> list[str]:
        """The ways to go on after `before`."""
        further = [f"{before} {self._text(separator) if separator else ''} {names.rule}"] if names.edges else []
        return further + [f"{before} {self._text('}')}"] * may_close

    def _text(self, text: str) -> str:
        """By a name, since llguidance makes a symbol of each literal that it meets."""
        return self._rules.terminal(quoted(text))

    def _rule(self, alternatives: list[str]) -> str:
        self._rules_left -= 1
        if self._rules_left < 0:
            raise _TooLarge
        return self._rules.rule(" | ".join(alternatives))

    def _with(self, trie: _Trie, text: str, leaf: _Trie) -> _Trie:
        """No text starts with another, since each ends with its closing quote and a colon."""
        edge = text, leaf
        if text[0] in trie.edges:
            label, child = trie.edges[text[0]]
            shared = next(
                (at for at, pair in enumerate(zip(label, text, strict=False)) if pair[0] != pair[1]), len(label)
            )
            if shared < len(label):
                child = _Trie("", {label[shared]: (label[shared:], child)})
            edge = text[:shared], self._with(child, text[shared:], leaf)
        edges = trie.edges | {text[0]: edge}
        ways = [self._rules.rule(f"{self._text(word)} {to.rule}") for word, to in edges.values()]  # most exist already
        return _Trie(self._rule(ways), edges)

    def _part(self, node: Any) -> str:
        bare = {key: node[key] for key in node if key in schemas.keywords(node)} if isinstance(node, dict) else node
        text = json.dumps(bare)
        if text not in self._parts:
            self._copies_left -= "$ref" in text
            if self._copies_left < 0:
                raise _TooLarge
            self._parts[text] = self._plain(schemas.standalone(bare, self._root))
        return self._parts[text]


def quoted(text: str) -> str:
    """As a string in Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
