"""JSON schemas as pydantic, zod and Go write them, rewritten into what llguidance enforces.

A rewrite may allow less than the original, but never more. What has no rewrite is left for llguidance to refuse.
"""

import math
import re
from typing import Any

import regex

from halimede.processing.schemas import (
    FORMATS,
    LIMITS,
    SHAPE,
    Schema,
    Unenforceable,
    as_list,
    choices_of,
    nodes,
    property_schema,
    resolved,
    rewritten,
)

_IDLE: Schema = {"uniqueItems": False, "dependencies": {}, "dependentRequired": {}, "dependentSchemas": {}}
_IDLE |= {"unevaluatedProperties": True, "unevaluatedItems": True, "minProperties": 0}
_MOST_MEMBERS = 256  # of a union inside a tagged one
_WIDEST = {"integer": 2**63 - 1024, "number": 10**15}  # llguidance's bounds are floats, which it turns into int64

# llguidance's dates allow 29 February in any year.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = f"^([0-9]{{4}}-(0[13-9]|1[0-2]|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[\^\]|\[(?:\\.|[^\]\\])+\]?", re.DOTALL)


def enforceable(root: Schema) -> Any:
    if "oneOf" in repr(root):
        root = rewritten(root, dict)  # a copy
        for node in nodes(root):
            _require_tag(node, root)
    return rewritten(root, lambda node: _enforceable(node, root))


def flat_properties(root: Schema) -> tuple[Schema, set[str]]:
    """The properties of an object that is nothing more, and the names of those that are required."""
    node = resolved(root, root)
    node = node if isinstance(node, dict) else root
    beyond = enforceable({key: node[key] for key in node.keys() & (LIMITS | {"anyOf", "enum", "const", "$ref"})})
    for key in sorted(beyond.keys() - {"additionalProperties"} if isinstance(beyond, dict) else ["not"]):
        raise Unenforceable(f"{key} at the top of a schema, in this model's tool format")
    required, properties = as_list(node.get("required", [])), node.get("properties", {})
    if not isinstance(properties, dict) or not all(isinstance(name, str) for name in required):
        raise Unenforceable("properties must be an object, and required a list of names")
    return properties | {name: property_schema(root, name) for name in required}, set(required)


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
    inner = [_members(each, root, depth - 1) for each in as_list(node.get("oneOf", node.get("anyOf")))[:_MOST_MEMBERS]]
    return [member for each in inner for member in each] if all(inner) and len(inner) < _MOST_MEMBERS else []


def _tells_apart(tag: str, branches: list[list[Schema]], root: Schema) -> bool:
    seen: set[Any] = set()
    for branch in branches:
        own: set[Any] = set()
        for member in branch:
            schema = resolved(member["properties"].get(tag), root)
            values = choices_of(schema) if isinstance(schema, dict) else None
            if not values or any(isinstance(value, dict | list) for value in values):
                return False
            own.update(values)
        if own & seen:
            return False
        seen |= own
    return True


def _enforceable(node: Schema, root: Schema) -> Any:
    node = {key: value for key, value in node.items() if key not in _IDLE or value != _IDLE[key]}
    if node.get("not") in ({}, True):  # zod's way to say "absent"
        return False
    if node.get("format") not in FORMATS:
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
    widest = _WIDEST["integer" if "number" not in as_list(node.get("type", "number")) else "number"]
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
    limits = {} if names is True else {key: names[key] for key in names.keys() & (LIMITS | SHAPE) - {"type"}}
    if limits.get("format") not in FORMATS:
        limits.pop("format", None)
    value = node.get("additionalProperties", True)
    if limits and node.keys() & {"properties", "patternProperties"}:
        return
    if limits.keys() in ({"enum"}, {"const"}):
        listed = as_list(limits["enum"]) if "enum" in limits else [limits["const"]]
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
    left = [name for name in as_list(node.get("required", [])) if isinstance(name, str) and name not in named]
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
