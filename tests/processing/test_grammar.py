import calendar
import contextlib
import random
import re

import pytest

from halimede.processing.grammar import Grammars
from halimede.processing.lark import MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import StructuredOutputs

CHOICES = ['say "yes"', "a\\b/c", "多行\n\t\x7f", "🙂", "a", "ab"]


def constraint(tokenizer, **shape):
    grammars = Grammars(tokenizer, 1003, [2])
    return grammars.constraint(grammars.write(lambda lark: lark.shape(StructuredOutputs(**shape)), "shape"), "shape")


def wander(tokenizer, rng, **shape):
    """The text of a walk that takes any allowed token, up to the end token."""
    grammar, text = constraint(tokenizer, **shape), b""
    while True:
        mask = int.from_bytes(grammar.mask(), "little")
        token = rng.choice([token for token in range(1008) if mask >> token & 1])
        assert token < tokenizer.size
        grammar.advance(token)
        if token == 2:
            return text.decode()
        text += tokenizer.token_bytes(token)


@pytest.mark.parametrize("name", ["byte_level", "sentencepiece"])
def test_patterns_and_choices_hold_on_any_walk(request, name):
    tokenizer, rng, pattern = request.getfixturevalue(name), random.Random(0), r"(ab|/c){1,3}\n[0-9]{2} é"
    assert all(re.fullmatch(pattern, wander(tokenizer, rng, regex=pattern)) for _ in range(10))
    assert {wander(tokenizer, rng, choice=CHOICES) for _ in range(80)} == set(CHOICES)


def test_json_has_no_free_whitespace(byte_level):
    schema = '{"type": "array", "items": {"const": {"a": null}}, "minItems": 2, "maxItems": 2}'
    assert wander(byte_level, random.Random(0), json=schema) == '[{"a": null}, {"a": null}]'


@pytest.mark.parametrize(("kind", "time"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_29_february_needs_a_leap_year(byte_level, kind, time):
    fresh = constraint(byte_level, json={"format": kind})
    for year in [1900, 2000, *range(2010, 2030)]:
        for day, exists in (("02-29", calendar.isleap(year)), ("02-28", True), ("12-31", True), ("04-31", False)):
            grammar = fresh.fork()
            with contextlib.nullcontext() if exists else pytest.raises(InvalidRequest):
                for token in [*byte_level.encode(f'"{year}-{day}{time}"'), 2]:
                    grammar.advance(token)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"json": nested(MAX_SCHEMA_DEPTH + 1)}, "levels deep"),
        ({"json": {"title": "x" * MAX_SCHEMA_CHARACTERS}}, "limit is"),
        ({"regex": "x" * (MAX_SCHEMA_CHARACTERS + 1)}, "limit is"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"regex": "(a"}, "unclosed group"),
    ],
)
def test_what_cannot_be_enforced_is_refused(byte_level, shape, words):
    with pytest.raises(InvalidRequest, match=words):
        constraint(byte_level, **shape)


def test_a_schema_at_the_depth_limit_works(byte_level):
    assert any(constraint(byte_level, json=nested(MAX_SCHEMA_DEPTH)).mask())
