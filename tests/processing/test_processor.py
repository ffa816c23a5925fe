import json

import pytest

from halimede import InvalidRequest, LoadError, Processor, Prompt, register_processor
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.processing.processor import load_processor
from halimede.protocol.schema import TokenizeRequest
from tests.checkpoints import edit_json

USER = {"role": "user", "content": "hi"}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
HISTORY = [USER, {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def processor(model, **settings):
    config = EngineConfig(model=str(model), **settings)
    return load_processor(config, open_checkpoint(config))


def render(processor, *messages, **options):
    return processor.apply_chat_template(TokenizeRequest(messages=list(messages), **options))[0]


@pytest.mark.parametrize("options", [{}, {"add_generation_prompt": False, "continue_final_message": True}])
def test_a_real_template_gives_the_ids_of_transformers(smollm2, options):
    from transformers import AutoTokenizer

    ours, messages = processor(smollm2), [USER, {"role": "assistant", "content": "Hello, 世界 "}]
    theirs = AutoTokenizer.from_pretrained(ours.checkpoint.path)
    expected = theirs.apply_chat_template(messages, **{"add_generation_prompt": True} | options)["input_ids"]
    assert ours.process(render(ours, *messages, **options), [], False).token_ids == expected


def test_a_text_that_brings_the_start_token_gets_no_second(folder, sentencepiece):
    sentencepiece.backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    for text in ("<s>hi", "hi"):
        assert processor(folder).process(text, [], True).token_ids.count(1) == 1


def test_the_tokenizer_may_come_from_another_folder(folder, sentencepiece):
    (folder / "other").mkdir()
    with pytest.raises(LoadError, match=r"tokenizer: .*other"):
        processor(folder, tokenizer=str(folder / "other"))
    sentencepiece.backend.save(str(folder / "other/tokenizer.json"))
    assert processor(folder, tokenizer=str(folder / "other")).tokenizer.encode("a") == sentencepiece.encode("a")


def test_where_a_template_comes_from(folder):
    named = [{"name": "default", "template": "{{ 'plain' }}"}, {"name": "tool_use", "template": "{{ tools|length }}"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert (render(processor(folder), USER), render(processor(folder), USER, tools=TOOLS)) == ("plain", "1")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ eos_token }}"}))
    assert render(processor(folder), USER) == "<|im_end|>"
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools[0].function.name }}")
    assert render(processor(folder), USER, tools=TOOLS) == "add"
    (folder / "chat_template.jinja").write_text("{{ 'é' }}\n{{ mood }}", "utf-8-sig", newline="\r\n")
    assert render(processor(folder), USER, chat_template_kwargs={"mood": "calm"}) == "é\ncalm"
    (folder / "other").write_text("{{ 'file' }}", "utf-16")
    assert render(processor(folder, chat_template=str(folder / "other")), USER) == "file"
    assert render(processor(folder, chat_template="{{ 'inline' }}"), USER) == "inline"


@pytest.mark.parametrize("template", ["/no/such/file.jinja", "{% for %}"])
def test_a_bad_template_stops_the_load(folder, template):
    with pytest.raises(LoadError, match="chat_template"):
        processor(folder, chat_template=template)


def test_a_missing_or_refusing_template_fails_the_request(folder):
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render(processor(folder, chat_template="{{ raise_exception('roles must alternate') }}"), USER)
    edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    with pytest.raises(InvalidRequest, match="--chat-template"):
        render(processor(folder), USER)


def test_text_parts_and_the_developer_role(folder):
    message = {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    assert render(processor(folder), message).startswith("<|im_start|>system\na\nb<|im_end|>")


@pytest.mark.parametrize(
    ("message", "words"),
    [
        *[
            ({"role": "user", "content": [{"type": kind}]}, f"messages.0.content.0: .*{kind}")
            for kind in ("image_url", "video_url", "input_audio")
        ],
        ({"role": "user", "content": [7]}, "messages.0.content.0"),
        ({"role": "user"}, "messages.0.content"),
        ({"role": "king", "content": ""}, "messages.0.role"),
        ({"role": "assistant", "tool_calls": [{}]}, "messages.0.tool_calls.0"),
        ({"role": "assistant", "reasoning": 7}, "messages.0.reasoning"),
    ],
)
def test_a_bad_message_is_refused_by_name(folder, message, words):
    with pytest.raises(InvalidRequest, match=words):
        render(processor(folder), message)


def test_template_arguments_cannot_replace_the_template(folder):
    with pytest.raises(InvalidRequest, match=r"chat_template_kwargs\.chat_template"):
        render(processor(folder), USER, chat_template_kwargs={"chat_template": "{{ 1 }}"})


def test_a_template_that_knows_tools_gets_them_and_parsed_arguments(folder):
    template = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }} {{ messages|length }}"
    assert render(processor(folder, chat_template=template), *HISTORY, tools=TOOLS) == "add 1 3"


def test_a_template_that_knows_no_tools_gets_them_as_text(folder):
    text = render(processor(folder), *HISTORY, tools=TOOLS)
    assert text.startswith("<|im_start|>system\n") and json.dumps(TOOLS[0]) in text
    assert 'assistant\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>' in text
    assert "user\nThe call returned:\n2\n\nIf that is enough" in text


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"a": 1, "b": "Os', {"a": 1, "b": "Os"}), ('{"', {}), ("", {}), ("[1", {"_unparsed": "[1"})],
)
def test_a_call_that_was_cut_off_is_taken_back(folder, arguments, shown):
    call = CALL | {"function": {"name": "add", "arguments": arguments}}
    assert json.dumps(shown) in render(processor(folder), USER, {"role": "assistant", "tool_calls": [call]})


STRICT_TURNS = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) or m.role == 'system' %}"
    "{{ raise_exception('turns must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
SYSTEM_FIRST = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}"
)
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.mark.parametrize("template", [STRICT_TURNS, SYSTEM_FIRST, NO_SYSTEM])
def test_an_agents_conversation_passes_a_strict_template_whole(folder, template):
    roles = ["system", "developer", "user", "user", "assistant", "tool", "tool", "user", "developer", "user"]
    messages = [{"role": role, "content": f"text {place}."} for place, role in enumerate(roles)]
    messages[4]["tool_calls"] = [CALL, CALL]
    text = render(processor(folder, chat_template=template), *messages, tools=TOOLS)
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places) and json.dumps(TOOLS[0]) in text and text.count('{"a": 1}') == 2


def test_a_registered_processor_is_chosen_by_model_type_and_given_the_images(folder):
    @register_processor("painter")
    class Painter(Processor):
        takes_images = True

        def process(self, text, images, add_special_tokens):
            return Prompt([len(images)])

    assert type(processor(folder)) is Processor
    edit_json(folder / "config.json", model_type="painter")
    painter = processor(folder, chat_template="{% for part in messages[0].content %}{{ part.type }} {% endfor %}")
    content = [{"type": "image_url", "image_url": {"url": "data:a"}}, {"type": "text", "text": "what?"}]
    text, images = painter.apply_chat_template(TokenizeRequest(messages=[{"role": "user", "content": content}]))
    assert (text, images, painter.process(text, images, False).token_ids) == ("image text ", ["data:a"], [1])
