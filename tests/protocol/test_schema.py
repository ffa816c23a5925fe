import json

import pytest

from halimede.protocol import schema, wire
from halimede.protocol.errors import ErrorKind, InvalidRequest, RequestError
from halimede.protocol.params import SamplingParams


def test_a_call_crosses_the_wire_with_its_unset_fields_unset():
    sampling = SamplingParams(stop="x", logit_bias={3: 1}, structured_outputs={"json": {"type": "null"}})
    call = schema.GenerateRequest(prompts=["é", [1]], sampling=sampling, priority=-1)
    decoded = wire.decode_request(wire.encode_request(call))
    assert decoded.model_dump() == call.model_dump()
    assert decoded.sampling.with_defaults({"temperature": 0.5, "stop": ["y"]}) == sampling.model_copy(
        update={"temperature": 0.5}
    )


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"version": 2}, "version"),
        ({"op": ["dance"]}, "op"),
        ({"colour": 1}, "colour"),
        ({"prompts": None}, "prompts"),
        ({"prompts": [[1, 2.5]]}, "prompts.0"),
        ({"prompts": ["\ud800"]}, schema.INPUT_NAME),
        ({"tools": [{}]}, "tools"),
        ({"sampling": {"temperature": float("nan")}}, "temperature"),
        ({"sampling": {"max_tokens": True}}, "max_tokens"),
        ({"sampling": {"stop": [""]}}, "stop.0"),
        ({"sampling": {"early_stopping": True}}, "early_stopping"),
        ({"sampling": {"structured_outputs": {"regex": "a", "choice": ["a"]}}}, "structured_outputs"),
    ],
)
def test_a_bad_call_names_its_field(change, field):
    with pytest.raises(InvalidRequest) as caught:
        wire.decode_request(json.dumps({"version": 1, "op": "generate", "prompts": ["a"]} | change))
    assert caught.value.field == field


def test_settings_that_ask_for_nothing_are_taken_and_numbers_may_be_strings():
    params = SamplingParams(early_stopping=False, bad_words=None, top_p=None, max_tokens="8")
    assert params.model_dump(exclude_unset=True) == {"max_tokens": 8}


def test_errors_survive_being_text():
    for error in (InvalidRequest("top_p", "bad: very"), RequestError(ErrorKind.OVERLOADED, "full: wait")):
        decoded = wire.decode_error(str(error))
        assert (decoded.kind, decoded.field, decoded.message) == (error.kind, error.field, error.message)
    assert wire.decode_error("Request for unknown model: 'm' is not found").kind is ErrorKind.UNAVAILABLE
