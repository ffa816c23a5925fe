"""Objects with thousands of optional properties: the language of the schema, at a small cost for each token."""

import json
import random

import jsonschema
import pytest

from halimede import InvalidRequest
from halimede.processing import grammar
from halimede.processing.tokenizer import load_tokenizer
from tests.llm.scripted import END, write_folder

NAMES = [f"p{number}" for number in range(3000)] + ["", 'quo"te', "back\\slash", "é你", "p", "p1 "]
KINDS = [{"type": "integer"}, {"$ref": "#/$defs/flag"}, {"enum": ["a", "ab"], "description": "a word"}]
VALUES = [7, True, "ab"]
WIDE = {
    "type": "object",
    "properties": {name: KINDS[place % 3] for place, name in enumerate(NAMES)},
    "required": ["p1500"],
    "additionalProperties": False,
}
NESTED = {
    "type": "object",
    "properties": {"rows": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/wide"}, {"type": "null"}]}}},
    "required": ["rows"],
    "$defs": {"wide": WIDE, "flag": {"type": "boolean"}},
}
VALIDATOR = jsonschema.Draft202012Validator(NESTED)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Under a limit that holds only if few alternatives are ever open at once."""
    tokenizer = load_tokenizer(write_folder(tmp_path_factory.mktemp("model")))
    grammars, limits = grammar.Grammars(tokenizer, 1003, [END]), grammar.LLParserLimits(max_items_in_row=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar, "_PARSER_LIMITS", limits)
        return tokenizer, grammars.constraint(grammars.write(lambda lark: lark.json(NESTED), "schema"), "schema")


def accepts(compiled, value):
    tokenizer, constraint = compiled[0], compiled[1].fork()
    try:
        for token in tokenizer.encode(json.dumps(value, ensure_ascii=False)):
            constraint.advance(token)
    except InvalidRequest:
        return False
    return bool(constraint.mask()[0] >> END & 1)


def row(*places):
    return {NAMES[place]: VALUES[place % 3] for place in places}


def test_any_properties_in_their_order_are_taken(compiled):
    rng = random.Random(0)
    for _ in range(30):
        places = sorted({1500, *rng.sample(range(3000), rng.randrange(6)), *rng.sample(range(3000, len(NAMES)), 2)})
        VALIDATOR.validate(value := {"rows": [row(*places), None, row(1500)]})
        assert accepts(compiled, value)


@pytest.mark.parametrize(
    "wrong", [{}, row(3), row(1501), row(9, 3, 1500), row(1500) | {"p3000": 1}, row(1500) | {"p1501": 7}], ids=str
)
def test_a_missing_an_unknown_or_a_misplaced_property_is_not(compiled, wrong):
    assert not accepts(compiled, {"rows": [wrong]})


def test_whatever_the_masks_allow_fits_the_schema(compiled):
    tokenizer, rng = compiled[0], random.Random(1)
    for _ in range(10):
        constraint, tokens = compiled[1].fork(), []
        while END not in tokens:
            mask = int.from_bytes(constraint.mask(), "little")
            tokens.append(rng.choice([token for token in range(1003) if mask >> token & 1]))
            constraint.advance(tokens[-1])
        VALIDATOR.validate(json.loads(tokenizer.decode(tokens[:-1])))
