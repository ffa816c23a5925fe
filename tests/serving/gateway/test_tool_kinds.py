"""What Codex and Claude Code send beside plain functions."""

import json
import random
import re

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from halimede.protocol.errors import InvalidRequest
from halimede.serving.dialects.anthropic.prompt import read_prompt
from halimede.serving.dialects.openai.responses import Responses
from halimede.serving.dialects.openai.responses_tools import Toolbox
from tests.processing.replies.families import FAMILIES, HERMES
from tests.processing.replies.model import USER, Model, write_model
from tests.serving.gateway.test_agents import KEY, RESPONSES_TOOLS, events, gateway, post, shared  # noqa: F401

GRAMMAR = r"""start: "SAY \"" line+ end?  // a comment with "quotes"
line: ("+" | "a".."c") /(.*)/ LF -> row
end: /[^a-z+]\\\t/
%import common.LF
"""
LANGUAGE = re.compile(r'SAY "([+a-c].*\n)+([^a-z+]\\\t)?')
NOTE = {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR}}
SPACE = {"type": "namespace", "name": "math", "description": "Sums.", "tools": RESPONSES_TOOLS}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TEXT = 'SAY "+ a \\ "é"\t\nb\n'


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def test_calls_come_back_in_their_own_kinds_and_can_be_sent_again(gateway):  # noqa: F811
    said = [call("math__add", {"a": 1}), call("note", {"input": TEXT}), call("tool_search", {"query": "x"})]
    gateway.model.script = gateway.encode("\n".join(said))
    asked = {"input": "hi", "tools": [SPACE, {"type": "web_search"}, NOTE, SEARCH]}
    found = events(post(gateway, "/v1/responses", asked | {"stream": True}))
    for each in found:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(each)
    assert [each["delta"] for each in found if each["type"] == "response.custom_tool_call_input.delta"] == [TEXT]
    added, noted, searched = output = found[-1]["response"]["output"]
    assert (added["type"], added["namespace"], added["name"]) == ("function_call", "math", "add")
    assert (noted["type"], noted["input"]) == ("custom_tool_call", TEXT)
    assert (searched["type"], searched["arguments"]) == ("tool_search_call", {"query": "x"})
    assert found[-1]["response"]["tools"] == [SPACE, NOTE, SEARCH]

    results = [{"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "ok"} for each in output[:2]]
    late = {"type": "function", "name": "late", "defer_loading": True}
    results += [{"type": "tool_search_output", "call_id": searched["call_id"], "tools": [late]}]
    request = Responses(asked | {"input": [USER, *output, *results]}, "m").request
    names = ["math__add", "note", "tool_search"]
    assert [each["function"]["name"] for each in request.messages[1]["tool_calls"]] == names
    assert [each["function"]["name"] for each in request.tools] == [*names, "late"]


def test_a_hosted_tool_cannot_be_forced(gateway):  # noqa: F811
    for choice, cause in (({"type": "web_search"}, "cannot run the hosted tool"), ("required", "needs tools")):
        with pytest.raises(openai.BadRequestError, match=cause):
            gateway.client.responses.create(model="m", input="hi", tools=[{"type": "web_search"}], tool_choice=choice)


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_model_writes_under_a_custom_tools_grammar_is_in_its_language(tmp_path, family):
    model = Model(write_model(tmp_path, FAMILIES[family].template, FAMILIES[family].markers))
    digits = NOTE | {"format": {"type": "grammar", "syntax": "regex", "definition": r'"\d+|x'}}
    for tool, language in ((NOTE, LANGUAGE), (digits, re.compile(r'"\d+|x'))):
        fields = {"tools": Toolbox([tool]).functions, "tool_choice": "required", "parallel_tool_calls": False}
        walks = [model.wander(random.Random(seed), 600, **fields) for seed in range(3)]
        for tokens in filter(None, walks):
            ((_, arguments),) = model.read(tokens, **fields)["calls"]
            assert language.fullmatch(arguments["input"])
    assert any(walks)


@pytest.mark.parametrize(
    "text", [TEXT, 'SAY "c\n"\\\t', 'SAY "c\n\n\\\t', 'SAY "d\n', 'SAY "a', "SAY a\n", 'SAY "a\nx\\\t']
)
def test_a_custom_tools_grammar_takes_its_language_and_no_more(tmp_path, text):
    model = Model(write_model(tmp_path, FAMILIES["qwen3"].template, HERMES))
    allowed = model.allows(call("note", {"input": text}), tools=Toolbox([NOTE]).functions)
    assert allowed == bool(LANGUAGE.fullmatch(text))


@pytest.mark.parametrize(("text", "allowed"), [('(\n("a") )', True), ('(("a")', False), ('("a\n")', False)])
def test_a_recursive_grammar_with_ignored_space(tmp_path, text, allowed):
    grammar = 'start: "(" (start | ESCAPED_STRING) ")"\n%import common (WS, ESCAPED_STRING)\n%ignore WS'
    tool = NOTE | {"format": NOTE["format"] | {"definition": grammar}}
    model = Model(write_model(tmp_path, FAMILIES["qwen3"].template, HERMES))
    assert model.allows(call("note", {"input": text}), tools=Toolbox([tool]).functions) == allowed


@pytest.mark.parametrize(("text", "allowed"), [("1.5x", True), ("1.5", False), ("a.5x", False), ("1.\u0663x", False)])
def test_digits_inside_a_class_of_a_custom_tools_grammar(tmp_path, text, allowed):
    tool = NOTE | {"format": NOTE["format"] | {"definition": r"start: /[\d.]+[^\d.]/"}}
    model = Model(write_model(tmp_path, FAMILIES["qwen3"].template, HERMES))
    assert model.allows(call("note", {"input": text}), tools=Toolbox([tool]).functions) == allowed


def test_only_codex_hears_of_an_overflow_in_the_stream(gateway):  # noqa: F811
    asked, headers = {"input": "word " * 9000, "stream": True}, {"Authorization": f"Bearer {KEY}"}
    assert post(gateway, "/v1/responses", asked).status_code == 400
    found = events(post(gateway, "/v1/responses", asked, headers | {"originator": "codex_exec"}))
    assert found[-1]["type"] == "response.failed"
    assert found[-1]["response"]["error"]["code"] == "context_length_exceeded"


def test_the_context_of_reasoning():
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]}
    turn = [USER, thought, {"role": "assistant", "content": "a"}]

    def read(context):
        return Responses({"input": turn * 2, "reasoning": {"context": context}}, "m").request

    assert ["reasoning" in each for each in read("current_turn").messages] == [False, False, False, True]
    assert read("all_turns").chat_template_kwargs["preserve_thinking"]
    with pytest.raises(InvalidRequest, match=r"reasoning\.context"):
        read("some")


def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path):
    check = "{% if enable_thinking and reasoning_effort not in ('xhigh', 'medium', 'low') %}"
    check += "{{ raise_exception('no') }}{% endif %}"
    model = Model(write_model(tmp_path, check + "{{ reasoning_effort }} {{ messages[0].content }}"))
    wanted = {"none": "none", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}
    assert {effort: model.prompt([USER], reasoning_effort=effort).split()[0] for effort in wanted} == wanted


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it():
    tools = [{"name": name, "input_schema": {}, "defer_loading": name != "find"} for name in ("find", "a", "b")]
    found = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "body"}]}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "b"}, found],
    }
    budget = {"task_budget": {"type": "tokens", "total": 64000}}
    prompt, _ = read_prompt(
        {"messages": [{"role": "user", "content": [result]}], "tools": tools, "output_config": budget}
    )
    assert [each["function"]["name"] for each in prompt["tools"]] == ["find", "b"]
    assert [part["text"] for part in prompt["messages"][0]["content"]] == [
        "The tool b can be called now.",
        "T\nS\nbody",
    ]
