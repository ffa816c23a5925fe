"""Walks JSON schemas: their parts, their references, and the types and choices that they name."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from halimede.protocol.schema import GRAMMAR_KEYWORD

Schema = dict[str, Any]

_ONE = ("additionalProperties", "additionalItems", "items", "contains", "propertyNames", "if", "then", "else", "not")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
SHAPE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "enum", "const", "anyOf"}
SHAPE |= {"$ref", "$defs", "definitions"}
LIMITS = {  # every other keyword that rules a value out. The rest only annotate
    *("allOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems", "contains"),
    *("uniqueItems", "additionalItems", "unevaluatedItems", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


class Unenforceable(Exception):
    """The text names the keyword."""


def keywords(node: Schema) -> set[str]:
    """Those that rule any value out."""
    return node.keys() & (LIMITS | SHAPE)


def nodes(root: Any) -> list[Schema]:
    """The schema, and every one that it holds."""
    found = [root] if isinstance(root, dict) else []
    for node in found:
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                found += [each for each in value.values() if isinstance(each, dict)]
            elif key in _LISTS or key in _ONE:
                found += [each for each in as_list(value) if isinstance(each, dict)]
    return found


def only_shape(root: Schema) -> Schema:
    """Its types, names and choices, for a tool that did not ask for more."""

    def shape(node: Schema) -> Schema:
        node = node | {"anyOf": node["oneOf"]} if "oneOf" in node else node
        closed = "patternProperties" not in node
        return {key: value for key, value in node.items() if key in SHAPE and (closed or key != "additionalProperties")}

    return rewritten(root, shape)


def rewritten(node: Any, rewrite: Callable[[Schema], Any]) -> Any:
    """From the leaves up, and only where a schema stands: a property may well be named `format`."""
    if not isinstance(node, dict):
        return node
    result = dict(node)
    for key, value in node.items():
        if key in _LISTS and isinstance(value, list):
            result[key] = [rewritten(each, rewrite) for each in value]
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: rewritten(each, rewrite) for name, each in value.items()}
        elif key in _ONE:
            result[key] = rewritten(value, rewrite)
    return rewrite(result)


def type_name(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def types(schema: Any, root: Schema) -> frozenset[str]:
    """Those that it names, in any of its branches. Empty if it names none."""
    found: set[str] = set()
    for node in _branches(schema, root):
        found |= {name for name in as_list(node.get("type", [])) if isinstance(name, str)}
        found |= set(map(type_name, choices_of(node) or ())) | ({"null"} if node.get("nullable") is True else set())
    return frozenset(found)


def bare_strings(schema: Any, root: Schema) -> bool | list[str]:
    """True if it takes any string, or the strings that it lists, and else at most null. False for any other schema."""
    kinds, branches = types(schema, root), list(_branches(schema, root))
    limits = [key for node in branches for key in node.keys() & LIMITS if key != "format" or node[key] in FORMATS]
    if kinds - {"null"} != {"string"} or limits or any(GRAMMAR_KEYWORD in node for node in branches):
        return False
    lists = [choices for node in branches if (choices := choices_of(node)) is not None]
    if not lists:
        return True
    listed = [each for each in lists[0] if each is not None]
    if len(lists) > 1 or not all(isinstance(each, str) and re.fullmatch(r"[^\n<]*", each) for each in listed):
        return False
    return listed + ["null"] * ("null" in kinds and any(node.get("type") == "null" for node in branches))


def property_schema(root: Schema, name: str) -> Any:
    for node in _branches(root, root):
        if isinstance(node.get("properties"), dict) and name in node["properties"]:
            return node["properties"][name]
    return root.get("additionalProperties", True)


def standalone(schema: Any, root: Schema) -> Any:
    """A part of `root`, with what its references need."""
    if not isinstance(schema, dict) or "$ref" not in repr(schema):
        return schema

    def moved(node: Schema) -> Schema:
        inside = isinstance(node.get("$ref"), str) and re.match("#(/|$)", node["$ref"])
        return node | {"$ref": "#/$defs/root" + node["$ref"][1:]} if inside else node

    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return rewritten(schema, moved) | {"$defs": {"root": rewritten(whole, moved)}}


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += [_target(node, root), *(each for key in _LISTS[:3] for each in as_list(node.get(key, [])))]


def resolved(node: Any, root: Schema) -> Any:
    """What a schema that is only a reference points to."""
    only = isinstance(node, dict) and node.keys() & (LIMITS | SHAPE) - {"type", "$defs", "definitions"} == {"$ref"}
    return _target(node, root) if only else node


def _target(node: Schema, root: Schema) -> Any:
    reference = node.get("$ref")
    found: Any = root
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    for part in unquote(reference).split("/")[1:]:
        members = {str(place): each for place, each in enumerate(found)} if isinstance(found, list) else found
        found = members.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return found


def choices_of(node: Schema) -> list[Any] | None:
    return [node["const"]] if "const" in node else as_list(node["enum"]) if "enum" in node else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
