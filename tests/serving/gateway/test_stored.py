"""Stored responses: earlier turns and items by id, apart for each key, and within their bounds."""

import openai
import pytest

from halimede.serving.dialects.store import ResponseStore
from tests.processing.replies.families import FAMILIES, HERMES
from tests.processing.replies.model import write_model
from tests.serving.gateway.test_agents import RESPONSES_TOOLS, TURN
from tests.serving.gateway.test_faults import scripted_gateway


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3"].template, HERMES, special=False)
    with scripted_gateway(folder, ["mine", "theirs"], {"store_bytes": 40_000}) as gateway:
        gateway.mine, gateway.theirs = (gateway.client.with_options(api_key=key) for key in ("mine", "theirs"))
        gateway.model.script = gateway.encode(TURN)
        yield gateway


def ask(client, **fields):
    return client.responses.create(**{"model": "m", "input": "hi", "tools": RESPONSES_TOOLS} | fields)


def prompt_of(client, **fields):
    return client.post("/responses/render", body={"tools": RESPONSES_TOOLS, **fields}, cast_to=object)["token_ids"]


def results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [{"type": "function_call_output", "call_id": call.call_id, "output": "3"} for call in calls]


def test_every_way_of_continuing_gives_the_prompt_of_the_whole_conversation(gateway):
    client, question = gateway.mine, {"role": "user", "content": "hi"}
    first = ask(client, instructions="Only for this turn.")
    second = list(ask(client, previous_response_id=first.id, input=results(first), stream=True))[-1].response
    assert second.previous_response_id == first.id and second.store
    whole = [question, *first.output, *results(first), *second.output, *results(second)]
    wanted = prompt_of(client, input=[item if isinstance(item, dict) else item.to_dict() for item in whole])
    assert prompt_of(client, previous_response_id=second.id, input=results(second)) == wanted
    for form in ({"type": "item_reference"}, {}):
        references = [item if isinstance(item, dict) else {"id": item.id, **form} for item in whole]
        assert prompt_of(client, input=references) == wanted


def test_retrieve_list_and_delete(gateway):
    stored = gateway.mine.responses
    made = ask(gateway.mine, input=[{"role": "user", "content": str(number)} for number in range(5)])
    assert stored.retrieve(made.id) == made
    assert [item.content[0].text for item in stored.input_items.list(made.id, limit=2)] == list("43210")
    assert [item.content[0].text for item in stored.input_items.list(made.id, order="asc")] == list("01234")
    later = ask(gateway.mine, previous_response_id=made.id, input=results(made))
    stored.delete(made.id)
    with pytest.raises(openai.NotFoundError, match=made.id):
        stored.retrieve(made.id)
    with pytest.raises(openai.BadRequestError, match=f"an earlier turn: .*{made.id}"):
        ask(gateway.mine, previous_response_id=later.id)


def test_no_route_shows_one_keys_response_to_another(gateway):
    made, other = ask(gateway.mine), gateway.theirs
    attempts = [
        *(lambda call=call: call(made.id) for call in (other.responses.retrieve, other.responses.delete)),
        lambda: other.responses.input_items.list(made.id),
        *(lambda call=call: call(other, previous_response_id=made.id, input="hi") for call in (ask, prompt_of)),
        lambda: ask(other, input=[{"type": "item_reference", "id": made.output[0].id}]),
    ]
    for attempt in attempts:
        with pytest.raises((openai.NotFoundError, openai.BadRequestError), match="was not found"):
            attempt()
    assert gateway.mine.responses.retrieve(made.id) == made


@pytest.mark.parametrize("fields", [{"store": False}, {"metadata": {"a": "x" * 50_000}}], ids=["unwanted", "too large"])
def test_a_response_says_when_it_was_not_stored(gateway, fields):
    made = ask(gateway.mine, **fields)
    assert not made.store
    with pytest.raises(openai.NotFoundError):
        gateway.mine.responses.retrieve(made.id)


def test_the_largest_owner_loses_its_oldest_and_use_keeps_an_entry_young():
    now = [0]
    store = ResponseStore(100_000, 60, lambda: now[0])
    store.put(b"quiet", "kept", b"x" * 100, b"")
    for number in range(1000):
        store.put(b"busy", str(number), b"x" * 1000, b"")
        assert store.size <= 100_000 and store.get(b"busy", "0")
    assert not store.get(b"busy", "1") and store.get(b"busy", "999")
    now[0] = 50
    assert store.get(b"quiet", "kept")
    now[0] = 100
    assert not store.get(b"busy", "999")
    store.expire()
    assert store.size < 1000 and store.get(b"quiet", "kept")
