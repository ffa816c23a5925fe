"""Reasoning and tools through the three APIs and their own SDKs, over a model that follows a script."""

import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from halimede.serving.dialects.anthropic.prompt import read_prompt
from halimede.serving.dialects.openai.responses_input import read_input
from halimede.serving.dialects.openai.responses_tools import Toolbox
from tests.llm.scripted import FAIL
from tests.processing.replies.families import FAMILIES, HERMES
from tests.processing.replies.model import tool, write_model
from tests.serving.gateway.test_faults import USER, scripted_gateway

KEY = "secret"
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
CHAT_TOOLS = [tool("add", PARAMETERS["properties"])]
RESPONSES_TOOLS = [{"type": "function", "name": "add", "parameters": PARAMETERS}]
MESSAGES_TOOLS = [{"name": "add", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
TURN = f"<think>\nFirst I add, in a good many words.\n</think>\n\nSure.{CALL % 1}\n{CALL % 2}"
THOUGHT = "First I add, in a good many words."


class Count(pydantic.BaseModel):
    count: int


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3"].template, HERMES, special=False)
    with scripted_gateway(folder, [KEY]) as gateway:
        gateway.client.api_key = KEY
        with anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0, timeout=60) as client:
            gateway.claude = client.messages
            yield gateway


@pytest.fixture
def gateway(shared):
    shared.model.__init__()
    shared.model.script = shared.encode(TURN)
    return shared


def post(gateway, path, body, headers=None):
    headers = {"Authorization": f"Bearer {KEY}"} if headers is None else headers
    return httpx.post(gateway.url + path, json=body, headers=headers, trust_env=False, timeout=60)


def events(response):
    pairs = [each.split("\n") for each in response.text.strip().split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {each['type']}" for each in found]
    return found


def without_repeats(names):
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def test_chat_gives_reasoning_under_both_names(gateway):
    reply = gateway.chat(tools=CHAT_TOOLS)
    message = reply.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == (THOUGHT, THOUGHT, "Sure.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(gateway.encode(f"\n{THOUGHT}\n"))
    deltas = [chunk.choices[0].delta for chunk in gateway.chat(reasoning_effort="low", stream=True)]
    for name in ("reasoning", "reasoning_content"):
        assert "".join(getattr(delta, name, "") for delta in deltas) == THOUGHT


def test_the_routers_defaults_leave_a_plain_chat_plain(gateway):
    routed = {"include_reasoning": True, "separate_reasoning": True, "stream_reasoning": True, "no_stop_trim": False}
    assert gateway.chat(extra_body=routed).choices[0].message.content == TURN
    assert gateway.chat(extra_body={"separate_reasoning": True}).choices[0].message.reasoning == THOUGHT


def test_responses_are_the_same_streamed_or_not(gateway):
    asked = {"model": "m", "input": "hi", "tools": RESPONSES_TOOLS, "store": True, "text": {"verbosity": "low"}}
    with gateway.client.responses.stream(**asked) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, gateway.client.responses.create(**asked)):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", THOUGHT, "Sure.")
        assert [(call.name, call.arguments) for call in calls] == [("add", '{"a": 1}'), ("add", '{"a": 2}')]
        assert response.usage.output_tokens == len(gateway.model.script) + 1
        assert response.usage.output_tokens_details.reasoning_tokens > 0


def test_the_events_of_a_response_are_in_order_and_of_openais_types(gateway):
    found = events(post(gateway, "/v1/responses", {"input": "hi", "tools": RESPONSES_TOOLS, "stream": True}))
    for each in found:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each)
    assert [each["sequence_number"] for each in found] == list(range(len(found)))

    def item(kind, in_parts=True):
        inside = [f"{kind}.delta", f"{kind}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *inside, "content_part.done"] if in_parts else inside),
            "output_item.done",
        ]

    items = item("reasoning_text") + item("output_text") + item("function_call_arguments", False) * 2
    names = without_repeats([each["type"].removeprefix("response.") for each in found])
    assert names == ["created", "in_progress", *items, "completed"]
    assert [each["item"] for each in found if each["type"].endswith("item.done")] == found[-1]["response"]["output"]


def test_messages_are_the_same_streamed_or_not(gateway):
    asked = {"model": "m", "messages": USER, "tools": MESSAGES_TOOLS, "max_tokens": 999, "metadata": {"user_id": "u"}}
    with gateway.claude.stream(**asked) as stream:
        streamed = stream.get_final_message()
    count = gateway.claude.count_tokens(model="m", messages=USER, tools=MESSAGES_TOOLS).input_tokens
    for message in (streamed, gateway.claude.create(**asked)):
        anthropic.types.Message.model_validate(message.to_dict())
        thought, text, *calls = message.content
        assert (message.stop_reason, thought.thinking, text.text) == (
            "tool_use",
            THOUGHT,
            "Sure.",
        ) and thought.signature
        assert [(call.name, call.input) for call in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count


def test_the_events_of_a_message_are_in_order(gateway):
    body = {"messages": USER, "tools": MESSAGES_TOOLS, "max_tokens": 999, "stream": True}
    names = [each.get("delta", {}).get("type", each["type"]) for each in events(post(gateway, "/v1/messages", body))]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    blocks = [name for inside in deltas for name in ("content_block_start", *inside, "content_block_stop")]
    assert without_repeats(names) == ["message_start", *blocks, "message_delta", "message_stop"]


def test_each_api_says_why_it_ended(gateway):
    limit = len(gateway.encode(TURN.partition("1}")[0]))
    response = gateway.client.responses.create(model="m", input="hi", tools=RESPONSES_TOOLS, max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    asked = {"model": "m", "messages": USER, "tools": MESSAGES_TOOLS}
    assert gateway.claude.create(**asked, max_tokens=limit).stop_reason == "max_tokens"
    message = gateway.claude.create(**asked, max_tokens=999, stop_sequences=["ure"])
    assert (message.stop_reason, message.stop_sequence, message.content[1].text) == ("stop_sequence", "ure", "S")
    gateway.model.script = []
    assert gateway.claude.create(**asked, max_tokens=9).stop_reason == "end_turn"


def test_structured_output_follows_the_reasoning(gateway):
    gateway.model.script = gateway.encode('<think>Three.</think>\n\n{"count": 3}')
    assert gateway.client.responses.parse(model="m", input="hi", text_format=Count).output_parsed == Count(count=3)
    assert len(gateway.model.masks) == len(gateway.model.script) + 1
    assert gateway.claude.parse(model="m", messages=USER, max_tokens=99, output_format=Count).parsed_output.count == 3
    assert len(gateway.model.masks) == 2 * (len(gateway.model.script) + 1)


def second_turn(gateway, api):
    """The tokens that the first turn read and wrote, and those of the second that were cached."""
    question = [{"role": "user", "content": f"Add them for the {api} test."}]
    if api == "chat":
        first = gateway.chat(messages=question, tools=CHAT_TOOLS)
        message = first.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
        second = gateway.chat(messages=[*question, message, *results], tools=CHAT_TOOLS)
        return first.usage.total_tokens, second.usage.prompt_tokens_details.cached_tokens
    if api == "responses":
        first = gateway.client.responses.create(model="m", input=question, tools=RESPONSES_TOOLS)
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]
        ]
        second = gateway.client.responses.create(
            model="m", input=question + first.output + results, tools=RESPONSES_TOOLS
        )
        return first.usage.total_tokens, second.usage.input_tokens_details.cached_tokens

    def ask(label, messages):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: {label}"},
            {"type": "text", "text": "Be brief."},
        ]
        return gateway.claude.create(model="m", system=system, messages=messages, tools=MESSAGES_TOOLS, max_tokens=999)

    first = ask(1, question)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in first.content[2:]]
    second = ask(2, [*question, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    total = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    return total, second.usage.cache_read_input_tokens


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_the_second_turn_finds_all_of_the_first_in_the_cache(gateway, api):
    total, cached = second_turn(gateway, api)
    assert cached == (total - 1) // 16 * 16  # whole blocks, and the end token was never run


def test_an_assistant_message_at_the_end_is_continued(gateway):
    def count(*more):
        return gateway.claude.count_tokens(model="m", messages=[*USER, *more]).input_tokens

    assert count({"role": "assistant", "content": "So"}) == count() + len(gateway.encode("So"))


def test_images_become_chat_parts():
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    messages = read_prompt({"messages": [{"role": "user", "content": [result, image]}]})[0]["messages"]
    given = [{"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}]
    items = [{"type": "function_call_output", "call_id": "1", "output": given}, {"role": "user", "content": given}]
    wanted = [{"role": "tool", "tool_call_id": "1", "content": [part]}, {"role": "user", "content": [part]}]
    assert messages == read_input(items, Toolbox([])) == wanted


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "computer"}]}, "tools.0.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0.id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_responses_refuse_by_name(gateway, fields, name):
    response = post(gateway, "/v1/responses", {"input": "hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management.edits.0"),
        ({"stop_sequences": [3]}, "stop_sequences"),
    ],
)
def test_messages_refuse_by_name_in_their_own_shape(gateway, fields, name):
    response = post(gateway, "/v1/messages", {"messages": USER, "max_tokens": 1} | fields)
    error = response.json()
    assert (response.status_code, error["type"], error["error"]["type"]) == (400, "error", "invalid_request_error")
    assert error["error"]["message"].startswith(f"{name}: ")


def test_each_api_has_its_own_key_header(gateway):
    refused = post(gateway, "/v1/messages", {}, {"x-api-key": "wrong"})
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert post(gateway, "/v1/messages/count_tokens", {"messages": USER}, {"x-api-key": KEY}).status_code == 200
    assert post(gateway, "/v1/responses", {"input": "hi"}, {"x-api-key": KEY}).status_code == 401


def test_a_failure_mid_stream_makes_each_sdk_raise(gateway):
    streams = {
        openai.APIError: lambda: gateway.client.responses.create(model="m", input="hi", stream=True),
        anthropic.APIStatusError: lambda: gateway.claude.create(model="m", messages=USER, max_tokens=9, stream=True),
    }
    for error, begin in streams.items():
        gateway.model.__init__()
        gateway.model.script, gateway.model.pause_at = [*gateway.encode("ok"), FAIL], 1
        stream = begin()
        gateway.model.resume.set()
        with pytest.raises(error, match="overflowed"):
            list(stream)


@pytest.mark.parametrize("length", [9000, 500_000, 5_000_000])
def test_an_overlong_prompt_is_told_as_agents_expect(gateway, length):
    messages = [{"role": "user", "content": "?" * length}]
    for path, body in (("chat/completions", {"messages": messages}), ("responses", {"input": messages})):
        error = post(gateway, f"/v1/{path}", body).json()["error"]
        assert error["code"] == "context_length_exceeded" and "maximum context length is 8192" in error["message"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        gateway.claude.create(model="m", messages=messages, max_tokens=1)
