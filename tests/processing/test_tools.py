import copy
import itertools
import json
import random

import pytest

from halimede.processing.grammar import Grammars
from halimede.processing.tokenizer import Tokenizer
from halimede.processing.tools import HERMES, LLAMA3, ToolParser, choose_format, tool_grammar
from halimede.protocol.errors import InvalidRequest

ARGUMENTS = r'{"text": "a } \" </tool_call> \\", "more": {"x": [1, {}]}}'
ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]}}


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(form, pieces):
    parser, content, calls = ToolParser(form, {"add", "now"}), "", []
    for piece in [*pieces, None]:
        parser.finish() if piece is None else parser.feed(piece)
        text, deltas = parser.take()
        content += text
        for delta in deltas:
            if "name" in delta:
                assert delta["index"] == len(calls) and delta["id"]
                calls.append([delta["name"], ""])
            calls[delta["index"]][1] += delta["arguments"]
    return content, calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, hermes("add", ARGUMENTS), "", [["add", ARGUMENTS]]),
        (HERMES, f"Look.\n{hermes('add', '{}')}\n{hermes('now', '{}')}\n", "Look.", [["add", "{}"], ["now", "{}"]]),
        (HERMES, hermes("now", "{}") + " Done; bye", " Done; bye", [["now", "{}"]]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [["add", '{"a": 1}']]),
        (HERMES, '<tool_call>{"name": "now"}', "", [["now", "{}"]]),
        (HERMES, '<tool_call>\n{"name": "add", "arguments": {"a": ', "", [["add", '{"a": ']]),
        (HERMES, hermes("other", "{}"), None, []),
        (HERMES, " a < b <tool_call> no <tool_c", None, []),
        (HERMES, '<tool_call>\n{"name": "ad', None, []),
        (HERMES, '{"name": "add", "arguments": {}}', None, []),
        (LLAMA3, f'<|python_tag|>{{"name": "add", "parameters": {ARGUMENTS}}}', "", [["add", ARGUMENTS]]),
        (LLAMA3, '{"name":"add","parameters":{}}; {"name":"now","parameters":{}}', "", [["add", "{}"], ["now", "{}"]]),
        (LLAMA3, '{"type": "function", "name": "add", "parameters": {"a": 1}}', "", [["add", '{"a": 1}']]),
        (LLAMA3, '{"name": "add", "age": 3}', None, []),
        (LLAMA3, '{"name": ["add"]} {oops}', None, []),
        (LLAMA3, ' Try {"name": "add", "parameters": {}} \n', None, []),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, text, content, calls):
    cuts = [0, *sorted(random.Random(0).sample(range(len(text)), 6)), len(text)]
    for pieces in ([text], list(text), [text[a:b] for a, b in itertools.pairwise(cuts)]):
        assert parse(form, pieces) == (text if content is None else content, calls)


def test_arguments_stream_before_the_call_ends():
    parser = ToolParser(HERMES, {"add"})
    parser.feed('<tool_call>\n{"name": "add", "arguments": {"a"')
    assert parser.take()[1][0]["arguments"] == '{"a"'


def test_the_format_follows_the_template_unless_it_is_set():
    assert choose_format("auto", "<|start_header_id|>ipython") is LLAMA3
    assert choose_format("auto", "<tool_call>") is choose_format("hermes", "ipython") is HERMES


@pytest.fixture(scope="module", params=["text", "added", "special"])
def tokenizer(request, byte_level):
    """Models have the markers as ordinary text, as added tokens, or as special ones."""
    backend, markers = copy.deepcopy(byte_level.backend), ["<tool_call>", "</tool_call>", "<|python_tag|>"]
    if request.param != "text":
        (backend.add_tokens if request.param == "added" else backend.add_special_tokens)(markers)
    return Tokenizer(backend)


def allows(tokenizer, lark, text):
    constraint = Grammars(tokenizer, 1003, [2]).constraint(lark, "tools")
    for token in [*tokenizer.encode(text), 2]:
        if not constraint.mask()[token // 8] >> token % 8 & 1:
            with pytest.raises(InvalidRequest):
                constraint.advance(token)
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize("form", [HERMES, LLAMA3])
def test_the_grammar_allows_only_valid_calls(tokenizer, form):
    def call(name, **arguments):
        text = json.dumps(arguments)
        return hermes(name, text) if form is HERMES else f'{{"name": "{name}", "parameters": {text}}}'

    def allowed(several, otherwise):
        lark = tool_grammar([ADD, {"name": "now"}], form, tokenizer, several, otherwise)
        return {name for name, text in texts.items() if allows(tokenizer, lark, text)}

    texts = {
        "one": call("add", a=1),
        "two": call("add", a=1) + form.separator + call("now"),
        "prose": "hello there",
        "number": "12",
        "wrong type": call("add", a="x"),
        "missing": call("add"),
        "surplus": call("now", a=1),
        "unknown": call("sub", a=1),
    }
    assert allowed(False, None) == {"one"}
    assert allowed(True, None) == {"one", "two"}
    assert allowed(True, "TEXT") == {"one", "two", "prose", "number"}
    assert allowed(True, "/[0-9]+/") == {"one", "two", "number"}
