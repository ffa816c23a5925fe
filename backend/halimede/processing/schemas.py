"""JSON schemas as pydantic, zod and Go write them, rewritten into what llguidance enforces.

A rewrite may allow less than the original, but never more. What has no rewrite is left for llguidance to refuse.
"""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import regex

from halimede.protocol.schema import GRAMMAR_KEYWORD

Schema = dict[str, Any]

_ONE = ("additionalProperties", "additionalItems", "items", "contains", "propertyNames", "if", "then", "else", "not")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_SHAPE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "enum", "const", "anyOf"}
_SHAPE |= {"$ref", "$defs", "definitions"}
_LIMITS = {  # every other keyword that rules a value out. The rest only annotate
    *("allOf", "oneOf", "not", "if", "$dynamicRef", "$recursiveRef", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems", "contains"),
    *("uniqueItems", "additionalItems", "unevaluatedItems", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_IDLE: Schema = {"uniqueItems": False, "dependencies": {}, "dependentRequired": {}, "dependentSchemas": {}}
_IDLE |= {"unevaluatedProperties": True, "unevaluatedItems": True, "minProperties": 0}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MOST_MEMBERS = 256  # of a union inside a tagged one
_WIDEST = {"integer": 2**63 - 1024, "number": 10**15}  # llguidance's bounds are floats, which it turns into int64

# llguidance's dates allow 29 February in any year.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[\^\]|\[(?:\\.|[^\]\\])+\]?", re.DOTALL)


class Unenforceable(Exception):
    """The text names the keyword."""


def enforceable(root: Schema) -> Any:
    if "oneOf" in repr(root):
        root = _rewritten(root, dict)  # a copy
        for node in nodes(root):
            _require_tag(node, root)
    return _rewritten(root, lambda node: _enforceable(node, root))


def keywords(node: Schema) -> set[str]:
    """Those that rule any value out."""
    return node.keys() & (_LIMITS | _SHAPE)


def nodes(root: Any) -> list[Schema]:
    """The schema, and every one that it holds."""
    found = [root] if isinstance(root, dict) else []
    for node in found:
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                found += [each for each in value.values() if isinstance(each, dict)]
            elif key in _LISTS or key in _ONE:
                found += [each for each in _listed(value) if isinstance(each, dict)]
    return found


def _require_tag(union: Schema, root: Schema) -> None:
    """A oneOf whose branches differ in one property becomes an anyOf, once each branch requires that property.

    pydantic leaves a tag that has a default out of `required`. An object without it would fit several branches.
    """
    if not isinstance(union.get("oneOf"), list) or "anyOf" in union:
        return
    branches = [_members(branch, root) for branch in union["oneOf"]]
    members = [member for branch in branches for member in branch]
    if not members or not all(branches):
        return
    hint = union.get("discriminator")
    named = [hint.get("propertyName")] if isinstance(hint, dict) else []
    for tag in [*named, *list(members[0]["properties"])[:16]]:
        if isinstance(tag, str) and _tells_apart(tag, branches, root):
            for member in members:
                if tag not in member.get("required", []):
                    member["required"] = [*member.get("required", []), tag]
            union["anyOf"] = union.pop("oneOf")
            union.pop("discriminator", None)
            return


def _members(branch: Any, root: Schema, depth: int = 2) -> list[Schema]:
    """The objects that a branch stands for: several if it is a union itself, and none if it may be no object."""
    node = resolved(branch, root)
    if not isinstance(node, dict) or not depth:
        return []
    if node.get("type") == "object" and isinstance(node.get("properties"), dict):
        return [node] if isinstance(node.get("required", []), list) else []
    inner = [_members(each, root, depth - 1) for each in _listed(node.get("oneOf", node.get("anyOf")))[:_MOST_MEMBERS]]
    return [member for each in inner for member in each] if all(inner) and len(inner) < _MOST_MEMBERS else []


def _tells_apart(tag: str, branches: list[list[Schema]], root: Schema) -> bool:
    seen: set[Any] = set()
    for branch in branches:
        own: set[Any] = set()
        for member in branch:
            schema = resolved(member["properties"].get(tag), root)
            values = _choices(schema) if isinstance(schema, dict) else None
            if not values or any(isinstance(value, dict | list) for value in values):
                return False
            own.update(values)
        if own & seen:
            return False
        seen |= own
    return True


def only_shape(root: Schema) -> Schema:
    """Its types, names and choices, for a tool that did not ask for more."""

    def shape(node: Schema) -> Schema:
        node = node | {"anyOf": node["oneOf"]} if "oneOf" in node else node
        closed = "patternProperties" not in node
        return {
            key: value for key, value in node.items() if key in _SHAPE and (closed or key != "additionalProperties")
        }

    return _rewritten(root, shape)


def _rewritten(node: Any, rewrite: Callable[[Schema], Any]) -> Any:
    """From the leaves up, and only where a schema stands: a property may well be named `format`."""
    if not isinstance(node, dict):
        return node
    result = dict(node)
    for key, value in node.items():
        if key in _LISTS and isinstance(value, list):
            result[key] = [_rewritten(each, rewrite) for each in value]
        elif key in _MAPS and isinstance(value, dict):
            result[key] = {name: _rewritten(each, rewrite) for name, each in value.items()}
        elif key in _ONE:
            result[key] = _rewritten(value, rewrite)
    return rewrite(result)


def _enforceable(node: Schema, root: Schema) -> Any:
    node = {key: value for key, value in node.items() if key not in _IDLE or value != _IDLE[key]}
    if node.get("not") in ({}, True):  # zod's way to say "absent"
        return False
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if node.get("nullable") is True and isinstance(node.get("type"), str):  # OpenAPI's
        node["type"] = [node["type"], "null"]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _rust_pattern(node["pattern"])
    if node.get("format") in ("date", "date-time") and isinstance(node.get("allOf", []), list):
        node["allOf"] = [*node.get("allOf", []), {"pattern": _REAL_DAY}]
    if isinstance(node.get("anyOf"), list):  # pydantic's Decimal is a number, or a string with a look-ahead
        node["anyOf"] = [each for each in node["anyOf"] if not _looks_around(each)] or node["anyOf"]
    if node.get("maxItems") in (0, 1):
        node.pop("uniqueItems", None)
    if "unevaluatedProperties" in node and not node.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
        node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
    _narrow_bounds(node)
    _spell_out_names(node, root)
    _fold_patterns(node)
    return node


def _looks_around(node: Any) -> bool:
    return isinstance(node, dict) and bool(_LOOK_AROUND.search(str(node.get("pattern", ""))))


def _narrow_bounds(node: Schema) -> None:
    widest = _WIDEST["integer" if "number" not in _listed(node.get("type", "number")) else "number"]
    for key, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = node.get(key)
        if not isinstance(bound, int | float) or abs(bound) <= min(widest, 2**53):
            continue
        if sign * bound < 0 and abs(bound) > widest:
            raise Unenforceable(f"{key} is beyond {widest}")
        near = float(sign * min(sign * bound, widest))
        node[key] = int(near if sign * near <= sign * bound else math.nextafter(near, -sign * math.inf))


def _spell_out_names(node: Schema, root: Schema) -> None:
    """propertyNames, as properties or as patternProperties."""
    names = resolved(node.get("propertyNames"), root)
    if names is not True and not isinstance(names, dict):
        return
    limits = {} if names is True else {key: names[key] for key in names.keys() & (_LIMITS | _SHAPE) - {"type"}}
    if limits.get("format") not in _FORMATS:
        limits.pop("format", None)
    value = node.get("additionalProperties", True)
    if limits and node.keys() & {"properties", "patternProperties"}:
        return
    if limits.keys() in ({"enum"}, {"const"}):
        listed = _listed(limits["enum"]) if "enum" in limits else [limits["const"]]
        node["properties"] = {name: value for name in listed if isinstance(name, str)}
    elif limits.keys() == {"pattern"}:
        node["patternProperties"] = {str(limits["pattern"]): value}
    elif limits and limits.keys() <= {"minLength", "maxLength"}:
        node["patternProperties"] = {f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$": value}
    elif limits:
        return
    del node["propertyNames"]
    node |= {"additionalProperties": False} if limits else {}


def _fold_patterns(node: Schema) -> None:
    """Beside named properties, patterns may leave no other name to write, which llguidance finds only after a comma."""
    patterns, named = node.get("patternProperties"), node.get("properties")
    if not isinstance(patterns, dict) or not isinstance(named, dict) or not named:
        return
    if node.get("additionalProperties", True) is not False:
        return
    left = [name for name in _listed(node.get("required", [])) if isinstance(name, str) and name not in named]
    folded = {}
    for name in [*named, *left]:
        try:
            own = [value for pattern, value in patterns.items() if regex.search(pattern, name, timeout=0.01)]
        except (regex.error, TimeoutError, RecursionError, OverflowError) as error:
            raise Unenforceable(f"patternProperties: {error}") from None
        own += [named[name]] if name in named else []
        folded[name] = {"allOf": own} if own else False
    node["properties"] = folded
    del node["patternProperties"]


def _rust_pattern(pattern: str) -> str:
    """In JavaScript's classes `[`, `&&` and `~~` mean themselves, and `[^]` is any character."""

    def part(found: re.Match[str]) -> str:
        if found[0] == "[^]":
            return r"[\s\S]"
        if found[0].startswith("\\"):
            return found[0]
        return "[" + re.sub(r"\\.|[\[&~]", lambda each: each[0].rjust(2, "\\"), found[0][1:], flags=re.DOTALL)

    return pattern if "[[:" in pattern else _PATTERN_PART.sub(part, pattern)


def type_name(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def types(schema: Any, root: Schema) -> frozenset[str]:
    """Those that it names, in any of its branches. Empty if it names none."""
    found: set[str] = set()
    for node in _branches(schema, root):
        found |= {name for name in _listed(node.get("type", [])) if isinstance(name, str)}
        found |= set(map(type_name, _choices(node) or ())) | ({"null"} if node.get("nullable") is True else set())
    return frozenset(found)


def bare_strings(schema: Any, root: Schema) -> bool | list[str]:
    """True if it takes any string, or the strings that it lists, and else at most null. False for any other schema."""
    kinds, branches = types(schema, root), list(_branches(schema, root))
    limits = [key for node in branches for key in node.keys() & _LIMITS if key != "format" or node[key] in _FORMATS]
    if kinds - {"null"} != {"string"} or limits or any(GRAMMAR_KEYWORD in node for node in branches):
        return False
    lists = [choices for node in branches if (choices := _choices(node)) is not None]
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


def flat_properties(root: Schema) -> tuple[Schema, set[str]]:
    """The properties of an object that is nothing more, and the names of those that are required."""
    node = resolved(root, root)
    node = node if isinstance(node, dict) else root
    beyond = enforceable({key: node[key] for key in node.keys() & (_LIMITS | {"anyOf", "enum", "const", "$ref"})})
    for key in sorted(beyond.keys() - {"additionalProperties"} if isinstance(beyond, dict) else ["not"]):
        raise Unenforceable(f"{key} at the top of a schema, in this model's tool format")
    required, properties = _listed(node.get("required", [])), node.get("properties", {})
    if not isinstance(properties, dict) or not all(isinstance(name, str) for name in required):
        raise Unenforceable("properties must be an object, and required a list of names")
    return properties | {name: property_schema(root, name) for name in required}, set(required)


def standalone(schema: Any, root: Schema) -> Any:
    """A part of `root`, with what its references need."""
    if not isinstance(schema, dict) or "$ref" not in repr(schema):
        return schema

    def moved(node: Schema) -> Schema:
        inside = isinstance(node.get("$ref"), str) and re.match("#(/|$)", node["$ref"])
        return node | {"$ref": "#/$defs/root" + node["$ref"][1:]} if inside else node

    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return _rewritten(schema, moved) | {"$defs": {"root": _rewritten(whole, moved)}}


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(node := waiting.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting += [_target(node, root), *(each for key in _LISTS[:3] for each in _listed(node.get(key, [])))]


def resolved(node: Any, root: Schema) -> Any:
    """What a schema that is only a reference points to."""
    only = isinstance(node, dict) and node.keys() & (_LIMITS | _SHAPE) - {"type", "$defs", "definitions"} == {"$ref"}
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


def _choices(node: Schema) -> list[Any] | None:
    return [node["const"]] if "const" in node else _listed(node["enum"]) if "enum" in node else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
