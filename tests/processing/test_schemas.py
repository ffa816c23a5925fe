"""Schemas as their real producers write them are enforced, or refused before the first token."""

import collections
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from halimede import InvalidRequest
from tests.processing.replies.model import Model, write_model


class Colour(str, enum.Enum):
    RED = "red"
    GREEN = "绿"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    format: int = Field(3, ge=1, le=9, examples=[{"format": "x"}])


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Circle(pydantic.BaseModel, extra="forbid"):
    kind: Literal["circle"] = "circle"
    inside: "Annotated[Circle | Square, Field(discriminator='kind')] | None" = None


class Square(pydantic.BaseModel, extra="forbid"):
    kind: Literal["square", "box"] = "square"


def bounded(kind, **limits):
    return Annotated[kind, Field(**limits)]


TYPES = [
    *(int, float, str, bool, bytes, None, Any, complex, decimal.Decimal, Colour, Literal[1, "a", None], Cat, Dog),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, uuid.UUID, pydantic.UUID4, pathlib.Path),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress, pydantic.HttpUrl),
    *(pydantic.SecretStr, pydantic.Base64Str, pydantic.Json[int], pydantic.PositiveInt, pydantic.NegativeFloat),
    *(pydantic.ByteSize, pydantic.JsonValue, list[int], tuple[int, str], tuple[()], collections.deque[bool]),
    *(dict[str, int], dict[int, bool], dict[Colour, int], dict[Literal["a"], int], dict[pathlib.Path, int]),
    *(dict[bounded(str, pattern="^k[0-9]$"), int], dict[bounded(str, max_length=2), int], int | str | None),
    bounded(Cat | Dog, discriminator="kind"),
    bounded(Circle | Square, discriminator="kind"),  # the tags have defaults
    bounded(bounded(Circle | Square, discriminator="kind") | Cat, discriminator="kind"),
    bounded(int, ge=-(2**63), le=2**63 - 1),
    bounded(int, ge=0, le=2**64 - 1),
    bounded(int, gt=2**60 + 1, lt=2**60 + 2000),
    bounded(int, ge=-(10**30), le=10**30, multiple_of=7),
    bounded(float, ge=-1.7976931348623157e308, le=3.4028234663852886e38),
    bounded(float, gt=0, lt=1),
    bounded(float, ge=1e-9, le=1e-3),
    bounded(str, pattern=r"^\d{3}-[\w.+-]{1,4}$"),
    bounded(str, min_length=2, max_length=2**31 - 1),
    bounded(list[Colour], min_length=1, max_length=3),
    bounded(dict[str, int], min_length=1, max_length=2),
    bounded(set[int], max_length=1),
]
OTHERS = [  # as zod, Go and OpenAPI write them
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}},
    {"anyOf": [{"not": {}}, {"type": "string", "format": "cuid"}]},
    {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991, "format": "int64"},
    {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "x-order": 1, "deprecated": True},
    {"type": "object", "properties": {"a": {"const": 1}}, "unevaluatedProperties": False, "dependentRequired": {}},
    {"type": "string", "pattern": "^a[^]b[x[~]$"},
    {"type": "string", "format": "date", "pattern": "^20[0-9]{2}-02-2[89]$"},
    {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}}},
    {"type": "object", "properties": {"a": False, "b": {"enum": []}}, "additionalProperties": False},
    {
        "type": "object",
        "properties": {"score": {"type": "integer", "multipleOf": 5}},
        "patternProperties": {"^score$": {"minimum": 0}},
        "required": ["score"],
        "additionalProperties": False,
    },
]


def schema_of(kind):
    return pydantic.create_model("Reply", value=(kind, ...), __config__={"extra": "forbid"}).model_json_schema()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(write_model(tmp_path_factory.mktemp("model")))


def shaped(**shape):
    return {"sampling": {"structured_outputs": shape}}


@pytest.mark.parametrize("schema", [*map(schema_of, TYPES), *OTHERS], ids=lambda each: json.dumps(each)[-150:])
def test_every_walk_ends_in_a_valid_value(model, schema):
    rng = random.Random(0)
    walks = [model.wander(rng, 400, **shaped(json=schema)) for _ in range(12)]
    texts = [model.inputs.tokenizer.decode(tokens) for tokens in walks if tokens is not None]
    checked = json.loads(json.dumps(schema).replace("[^]", r"[\\s\\S]"))  # Python's patterns lack it
    for text in texts:
        jsonschema.validate(json.loads(text), checked, format_checker=jsonschema.FormatChecker(["date", "ipv4"]))
    assert len(texts) > 6


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (schema_of(set[int]), "uniqueItems"),
        (schema_of(dict[uuid.UUID, int]), "propertyNames"),
        (schema_of(bounded(int, ge=10**30)), "minimum"),
        ({"type": "string", "pattern": r"^(?!\.)\w+$"}, "look-around"),
        ({"not": {"type": "null"}}, "not"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(model, schema, keyword):
    with pytest.raises(InvalidRequest, match=keyword):
        model.constraint(**shaped(json=schema))


@pytest.mark.parametrize(
    "shape",
    [
        {"regex": r'"\d[\d]\\d"'},
        {"json": {"type": "string", "pattern": r"^\d[\d]\\?d$"}},
        {"grammar": r'?start: "\"" pair "\\d\""' + "\n" + r"pair: /\d[\d]/"},
        {"grammar": '# digits\nroot ::= "\\"" a-digit{2} "\\\\d\\""\na-digit ::= [0-9]'},
    ],
)
def test_patterns_and_grammars_mean_ascii_digits(model, shape):
    ending = 'd"' if "json" in shape else '\\d"'
    assert model.allows('"12' + ending, **shaped(**shape))
    assert not any(model.allows(f'"{digits}{ending}', **shaped(**shape)) for digits in ("٣2", "1٣", "1"))


@pytest.mark.parametrize("grammar", ["root ::= missing", "root ::= (", "start: missing", "start: (", "words"])
def test_a_bad_grammar_is_refused(model, grammar):
    with pytest.raises(InvalidRequest, match="structured_outputs"):
        model.constraint(**shaped(grammar=grammar))
