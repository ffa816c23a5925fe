import json
import random
import sys

import pytest

from halimede.processing.replies.formats import REASONING_FORMATS, THINK, TOOL_FORMATS
from halimede.processing.replies.parser import HELD_CHARACTERS, FormatParser, Thinking
from halimede.processing.tools import Function
from tests.processing.replies.model import gather

ARGUMENTS = r'{"text": "a } \" </tool_call> \\", "more": {"x": [1, {}]}}'
TYPES = {"text": "string", "digits": "string", "a": "integer", "yes": "boolean", "more": "object", "x": "number"}
PROPERTIES = {name: {"type": kind} for name, kind in TYPES.items()}
PROPERTIES["maybe"] = {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"word": {"type": "string"}}}
FUNCTIONS = {name: Function(name, PARAMETERS) for name in ("add", "now", "now.2")}
VALUES = {"text": ' a "b"\n<c> \\ ) ] } 世界🙂\n', "digits": "007", "a": -3, "yes": True, "x": 1.5, "maybe": None}
VALUES["more"] = {"k": [1, None, False, "]", {"z": "'"}]}
VARIANTS = [(name, place) for name, variants in TOOL_FORMATS.items() for place in range(len(variants))]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**values):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=add>\n{inside}</function>\n</tool_call>"


def parser_for(family, thinking=Thinking.MAY_OPEN):
    reasoning = REASONING_FORMATS["openai_gptoss"] if family == "openai" else THINK
    return FormatParser(TOOL_FORMATS[family], FUNCTIONS, reasoning, thinking)


def parse(family, pieces, cut_off=False, thinking=Thinking.MAY_OPEN):
    parser, got = parser_for(family, thinking), {"reasoning": "", "text": "", "calls": []}
    for piece in [*pieces, None]:
        parser.finish(cut_off) if piece is None else parser.feed(piece)
        gather(got, *parser.take())
    return got | {"complete": parser.complete}


def parse_at_every_cut(family, text, **options):
    whole = parse(family, [text], **options)
    assert parse(family, text, **options) == whole
    for cut in range(len(text)):
        assert parse(family, [text[:cut], text[cut:]], **options) == whole, cut
    return whole


def reply(family, place):
    """With reasoning that quotes a call, and the text and calls that it must give."""
    style, quoted = TOOL_FORMATS[family][place], TOOL_FORMATS[family][place].write([("now", {})])
    calls = [("add", VALUES), ("now.2", {}), ("add", {"maybe": "null?"})][: 1 if style.single else 3]
    thought, text = f"I might write {quoted} <here>.", "" if style.anchored else "Let me look [1]."
    if family == "openai":
        head = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant"
        return (
            f"{head}<|channel|>commentary<|message|>{text}<|end|><|start|>assistant{style.write(calls)}",
            thought,
            text,
            calls,
        )
    return f"<think>\n{thought}\n</think>\n\n{text}\n{style.write(calls)}\n", thought, text, calls


@pytest.mark.parametrize(("family", "place"), VARIANTS)
def test_any_cut_gives_the_same_reasoning_text_and_calls(family, place):
    written, thought, text, calls = reply(family, place)
    got = parse_at_every_cut(family, written)
    assert (got["reasoning"], got["text"], got["complete"]) == (thought, text, len(calls))
    assert [(name, json.loads(arguments)) for name, arguments in got["calls"]] == calls


@pytest.mark.parametrize(("family", "place"), VARIANTS)
def test_a_damaged_reply_loses_no_words_and_does_not_depend_on_cuts(family, place):
    rng, written = random.Random(0), reply(family, place)[0]
    for _ in range(40):
        at, other = rng.randrange(len(written)), rng.randrange(len(written))
        rest = rng.choice(["", written[at:], written[at + 3 :], written[other:]])
        text, cut_off = written[:at] + "zebra" + rest, rng.random() < 0.5
        got = parse(family, [text], cut_off)
        assert got == parse(family, text, cut_off), text
        for _, arguments in got["calls"] if got["complete"] == len(got["calls"]) else ():
            assert isinstance(json.loads(arguments), dict)
        assert "zebra" in json.dumps(got) or "call0" in text, text  # a call's own id is not kept


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", hermes("add", ARGUMENTS), "", [["add", ARGUMENTS]]),
        ("hermes", hermes("now", "{}") + " Done; bye", " Done; bye", [["now", "{}"]]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "add"}</tool_call>', "", [["add", '{"a": 1}']]),
        ("hermes", r'<tool_call>{"name": "add", "arguments": "{\"a\": 1}"}', "", [["add", '{"a": 1}']]),
        ("hermes", '<tool_call>{"name": "now"}', "", [["now", "{}"]]),
        ("hermes", '<tool_call>[{"name": "now", "arguments": {}}]</tool_call>', "", [["now", "{}"]]),
        ("hermes", hermes("add", '{"text": "a\nb"}'), "", [["add", r'{"text": "a\nb"}']]),
        ("hermes", hermes("other", "{}"), None, []),
        ("hermes", hermes("add", "{'a': 1}"), None, []),
        ("hermes", hermes("add", '{"a": 1,}'), None, []),
        ("hermes", hermes("add", '{"a": NaN}'), None, []),
        ("hermes", hermes("add", "[1]"), None, []),
        ("hermes", '<tool_call>\n{"name": "add", "arguments": {"a": ', None, []),
        ("hermes", " a < b <tool_call> no <tool_c", None, []),
        ("hermes", '<tool_call>\n{"name": "ad', None, []),
        ("hermes", '{"name": "add", "arguments": {}}', None, []),
        ("hermes", "Write <think> first, then </think>.\n", None, []),
        ("llama3_json", f'<|python_tag|>{{"name": "add", "parameters": {ARGUMENTS}}}', "", [["add", ARGUMENTS]]),
        ("llama3_json", '{"name":"add","parameters":{}}\n{"name":"now"}', "", [["add", "{}"], ["now", "{}"]]),
        ("llama3_json", '{"type": "function", "name": "add", "parameters": {"a": 1}}', "", [["add", '{"a": 1}']]),
        ("llama3_json", '{"name": "add", "age": 3}', None, []),
        ("llama3_json", '{"name": ["add"]} {oops}', None, []),
        ("llama3_json", ' Try {"name": "add", "parameters": {}} \n', None, []),
        (
            "pythonic",
            "[add(text='''a'b''', more={'k': (True, None)})]",
            "",
            [["add", '{"text": "a\'b", "more": {"k": [true, null]}}']],
        ),
        ("pythonic", "[add(1)]", None, []),
        ("pythonic", "[add(a=print(1))]", None, []),
        ("pythonic", "[a link](here)", None, []),
        ("qwen3_coder", xml(yes="True", more="{'k': None}"), "", [["add", '{"yes": true, "more": {"k": null}}']]),
        ("qwen3_coder", xml(a="many", text="12", new="[1]"), "", [["add", '{"a": "many", "text": "12", "new": [1]}']]),
        ("qwen3_coder", xml(text="a </parameter> b"), "", [["add", '{"text": "a </parameter> b"}']]),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n1\n</function>", None, []),
        ("mistral", "[TOOL_CALLS] add [ARGS] {}", "", [["add", "{}"]]),
        ("openai", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", "", [["now", "{}"]]),
        ("openai", "<|channel|>final<|message|>Hello.<|return|>", "Hello.", []),
    ],
)
def test_what_models_really_write(family, text, content, calls):
    got = parse_at_every_cut(family, text)
    assert (got["reasoning"], got["text"], got["calls"]) == ("", text if content is None else content, calls)


def test_a_call_that_a_limit_cuts_off_is_given_as_far_as_it_got():
    got = parse_at_every_cut("hermes", '<tool_call>\n{"name": "add", "arguments": {"a": ', cut_off=True)
    assert (got["text"], got["calls"], got["complete"]) == ("", [["add", '{"a": ']], 0)


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.OPEN, "So.\n</think>\n\n  x = 1", "So.", "  x = 1"),
        (Thinking.OPEN, "<think>So.</think> Yes", "So.", "Yes"),
        (Thinking.OPEN, "It never ends </thi", "It never ends </thi", ""),
        (Thinking.MAY_OPEN, "\n<think>\n\n</think>\n\nYes </think>", "", "Yes </think>"),
        (Thinking.CLOSED, "<think>So.</think>", "", "<think>So.</think>"),
    ],
)
def test_reasoning_starts_where_the_prompt_leaves_it(thinking, text, reasoning, content):
    got = parse_at_every_cut("hermes", text, thinking=thinking)
    assert (got["reasoning"], got["text"]) == (reasoning, content)


@pytest.mark.parametrize(
    "head", ['<tool_call>\n{"name": "add", "arguments": {"text": "', xml(text="$").partition("$")[0]]
)
def test_arguments_stream_before_the_call_ends(head):
    variants = TOOL_FORMATS["hermes" if "{" in head else "qwen3_coder"]
    for enforced, text in ((True, "a"), (False, "a" * HELD_CHARACTERS)):
        parser = FormatParser(variants, {"add": Function("add", PARAMETERS, enforced=enforced)}, THINK)
        parser.feed(head + text)
        assert parser.take()[2][0]["arguments"] == '{"text": "' + text


@pytest.mark.parametrize(
    ("family", "head", "unit"),
    [
        ("hermes", "", " "),
        ("hermes", "", '<tool_call>{"name": "'),
        ("hermes", "<think>", "</thin"),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": ', "["),
        ("qwen3_coder", xml(text="$").partition("$")[0], "\n</parameter>x"),
        ("pythonic", "[add(text='", "\\'"),
        ("gemma4", '<|tool_call>call:add{text:<|"|>', "<|"),
    ],
)
def test_the_work_is_linear_in_the_output(family, head, unit):
    def work(count):
        """Calls made, and the most text that the reader kept to look at again."""
        parser, calls, kept = parser_for(family), [], 0
        parser.feed(head)
        sys.setprofile(lambda *_: calls.append(0))
        for character in unit * count:
            parser.feed(character)
            kept = max(kept, len(parser._reader._text))
        parser.finish(False)
        sys.setprofile(None)
        return len(calls), kept

    work(600)  # patterns are compiled
    (few, kept), (many, kept_later) = work(300), work(1200)
    assert many <= 4.2 * few and kept_later == kept < 200
