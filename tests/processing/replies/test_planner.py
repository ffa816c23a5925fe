"""When reasoning is told from text, its budget, and the grammars that wait for it."""

import json
import random

import pytest
from loguru import logger

from halimede import InvalidRequest, LoadError
from tests.llm.scripted import END
from tests.processing.replies.families import FAMILIES, HERMES
from tests.processing.replies.model import USER, Model, tool, write_model

TOOLS = [tool("add", {"a": {"type": "integer"}}, required=["a"])]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
REPLY = "<think>\nab ab\n</think>\n\nYes."
SWITCH = "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
NUMBER = {"structured_outputs": {"json": {"type": "integer"}}}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>\w+)>",
            "close": "</run>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


@pytest.fixture(scope="module", params=["special", "added", "text"])
def folder(request, tmp_path_factory):
    markers, template = () if request.param == "text" else HERMES, FAMILIES["qwen3"].template + SWITCH
    return write_model(tmp_path_factory.mktemp("model"), template, markers, special=request.param == "special")


@pytest.fixture(scope="module")
def model(folder):
    return Model(folder)


@pytest.mark.parametrize(
    "asking",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"reasoning_effort": "low"},
        {"enable_thinking": True},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"include_reasoning": True},
        {"sampling": {"thinking_token_budget": 99}},
    ],
)
def test_reasoning_is_split_off_when_the_request_asks(model, asking):
    assert model.read(REPLY, **asking) == {"reasoning": "ab ab", "text": "Yes.", "calls": [], "finish": "stop"}
    assert abs(model.usage["reasoning_tokens"] - len(model.encode("\nab ab\n"))) <= 1


def test_a_plain_chat_keeps_the_thinking_unless_a_parser_is_named(folder, model):
    shown = {"skip_special_tokens": False}
    assert model.read(REPLY, sampling=shown)["text"] == REPLY and "reasoning_tokens" not in model.usage
    named = Model(folder, reasoning_parser="qwen3")
    assert named.read(REPLY)["reasoning"] == "ab ab"
    assert named.read(REPLY, messages=None, prompts=["hi"], sampling=shown)["text"] == REPLY


def test_reasoning_can_be_left_out_and_is_still_counted(model):
    assert model.read(REPLY, include_reasoning=False) == {
        "reasoning": "",
        "text": "Yes.",
        "calls": [],
        "finish": "stop",
    }
    assert model.usage["reasoning_tokens"] > 0


def test_only_the_end_of_the_prompt_opens_reasoning(model):
    def read(*messages, **options):
        return model.read("a</think>b", messages=list(messages), include_reasoning=True, **options)["reasoning"]

    begun = {"role": "assistant", "content": "<think>So"}
    assert read({"role": "user", "content": "Explain <think>"}) == ""
    assert read(USER, begun, continue_final_message=True) == "a"
    assert read(USER, begun | {"content": "<think>So</think>It"}, continue_final_message=True) == ""


def test_the_switches_reach_the_template(tmp_path, model):
    for off in ({"enable_thinking": False}, {"reasoning_effort": "none"}):
        assert model.prompt([USER], **off).endswith("</think>\n\n") and model.constraint(**off) is None
    echo = Model(write_model(tmp_path, "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"))
    assert echo.prompt([USER], reasoning_effort="high") == "high True True"


@pytest.mark.parametrize(
    ("answer", "options"),
    [("12", {"sampling": NUMBER, "include_reasoning": True}), (CALL, {"tools": TOOLS, "tool_choice": "required"})],
)
def test_a_grammar_starts_after_the_reasoning(model, answer, options):
    thought = '<think>\nNot <tool_call>{"name": "sub"}, but:\n</think>\n\n'
    assert model.allows(answer, **options) and model.allows(thought + answer, **options)
    assert not any(model.allows(text, **options) for text in (thought, thought + "No.", "<think>" + answer))
    assert not model.allows(thought + answer, enable_thinking=False, **options)


def test_a_model_that_does_not_think_gets_no_room_for_it(tmp_path):
    assert not Model(write_model(tmp_path)).allows("<think>a</think>12", sampling=NUMBER, include_reasoning=True)


@pytest.mark.parametrize("shape", [{}, NUMBER])
@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_closes_the_reasoning(model, shape, budget):
    options = {"sampling": shape | {"thinking_token_budget": budget}}
    constraint, (word,), tokens = model.constraint(**options), model.encode("ab"), model.encode("<think>")
    for token in tokens:
        constraint.advance(token)
    untouched = constraint.fork()
    for _ in range(budget + len(model.encode("</think>"))):
        mask = int.from_bytes(constraint.mask(), "little")
        tokens.append(word if mask >> word & 1 else mask.bit_length() - 1)
        constraint.advance(tokens[-1])
    assert model.read(tokens + model.encode("12"), **options)["reasoning"] == "ab" * budget
    assert model.usage["reasoning_tokens"] == budget
    assert bool(constraint.mask()[0] >> END & 1) != bool(shape)
    assert bool(untouched.mask()[word // 8] >> word % 8 & 1) == bool(budget)


def test_thinking_is_turned_off_even_by_a_template_with_no_switch(tmp_path):
    model = Model(write_model(tmp_path, FAMILIES["qwen3.5"].template, HERMES))
    assert model.allows("</think>Yes.", enable_thinking=False)
    assert not model.allows("So.</think>Yes.", enable_thinking=False)


def test_only_a_strict_tool_is_refused_for_its_schema(model):
    odd = {"to": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}}
    with pytest.raises(InvalidRequest, match=r"tools: the schema of mail .*uniqueItems"):
        model.constraint(tools=[*TOOLS, tool("mail", odd, strict=True)])
    options = {"tools": [tool("mail", odd, required=["to"], additionalProperties=False)], "tool_choice": "required"}
    for _, arguments in model.read(model.wander(random.Random(0), **options), **options)["calls"]:
        assert set(map(type, arguments["to"])) <= {bool}
    assert model.allows(CALL, tools=[tool("add", strict=True), tool("bad", {"x": {"$ref": "#/no"}})])


def test_allowed_tools_narrow_the_choice(model):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("now")]}}
    assert model.read(CALL, tools=[*TOOLS, tool("now")], tool_choice=choice)["calls"] == []


def test_a_response_template_is_read_by_transformers(tmp_path):
    model = Model(write_model(tmp_path, markers=["<muse>", "</run>"], response_template=RESPONSE_TEMPLATE))
    call = '<run add>{"a": "1"}</run>'
    got = model.read(f"<muse> {call} </muse>\nSo.\n{call}\n{call}", tools=TOOLS)
    assert got == {"reasoning": call, "text": "So.", "calls": [("add", {"a": 1})] * 2, "finish": "tool_calls"}
    for text in ("So <run add>{oops}</run> there", "So <run sub>{}</run>", 'So <run add>{"a'):
        assert model.read(text, tools=TOOLS) == {"reasoning": "", "text": text, "calls": [], "finish": "stop"}


@pytest.mark.parametrize(
    ("template", "level", "words"),
    [
        ("{{ tools }}{% for m in messages %}{{ m.content }}@{{ m.tool_calls }}{% endfor %}", "WARNING", "unknown"),
        (None, "INFO", "no format of tool calls"),
        (FAMILIES["glm4.7"].template, "INFO", "glm45"),
        ("{% for m in messages %}{{ m.content }}<|tool|>{{ m.tools }}<|/tool|>{% endfor %}", "INFO", "phi4_mini_json"),
    ],
)
def test_the_format_is_said_at_start(tmp_path, template, level, words):
    said = []
    sink = logger.add(said.append, format="{level} {message}")
    Model(write_model(tmp_path, template))
    logger.remove(sink)
    assert len(said) == 1 and said[0].startswith(level) and words in said[0]


def test_a_named_parser_wins_and_an_unknown_name_stops_the_load(tmp_path):
    folder = write_model(tmp_path)
    model = Model(folder, tool_call_parser="llama4_pythonic")
    assert "[NAME(KEY=" in model.prompt([USER], tools=TOOLS)
    assert model.read("[add(a=1)]", tools=TOOLS)["calls"] == [("add", {"a": 1})]
    for setting, words in (("tool_call_parser", "did you mean hermes"), ("reasoning_parser", "qwen3")):
        with pytest.raises(LoadError, match=f"{setting}: .*{words}"):
            Model(folder, **{setting: "hermez"})
    with pytest.raises(LoadError, match="response_template"):
        Model(folder, tool_call_parser="hf")


def test_our_own_ids_pass_a_template_that_wants_nine_characters(tmp_path):
    model = Model(write_model(tmp_path, FAMILIES["mistral small"].template))
    parser = model.inputs.process(model.request(tools=TOOLS))[0].reply.parser()
    parser.feed("[TOOL_CALLS]add[ARGS]" + json.dumps({"a": 1}))
    identity = parser.take()[2][0]["id"]
    assert len(identity) == 9 and identity.isalnum()
