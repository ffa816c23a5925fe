"""The path from text to the engine and back, over a model that follows a script."""

import threading
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer, processors

from halimede import ErrorKind, InvalidRequest, LoadError, RequestError, SamplingParams
from halimede.llm.frontend import Frontend
from halimede.processing.excerpts import WINDOW
from halimede.protocol.schema import GenerateRequest
from tests.checkpoints import edit_json
from tests.llm.scripted import END, FAIL, scripted_engine, write_folder
from tests.servers import wait_until

USER = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n'


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path)


@pytest.fixture
def start(folder):
    """Makes a front end whose model says a text, and then the end token."""
    with ExitStack() as engines:

        def start(text="", **settings):
            engine, model = scripted_engine(folder, **settings)
            engines.callback(engine.close)
            engines.callback(model.resume.set)
            frontend = Frontend(engine)
            model.script = frontend.inputs.tokenizer.encode(text) if text else []
            return frontend, model

        yield start


def begin(frontend, sampling=None, **fields):
    fields = fields if "messages" in fields else {"prompts": ["hi"]} | fields
    woken = threading.Semaphore(0)
    generation = frontend.open_here(GenerateRequest(sampling=SamplingParams(**sampling or {}), **fields), woken.release)
    return generation, woken


def replies(generation, woken):
    result = []
    while not (result and result[-1]["final"]):
        assert woken.acquire(timeout=60)
        result += filter(None, [generation.read()])
    assert generation.read() is None
    return result


def answer(frontend, sampling=None, **fields):
    (reply,) = replies(*begin(frontend, sampling, **fields))
    return reply["choices"][0] | reply["usage"]


def idle(frontend):
    stats = frontend.engine.stats()
    return stats.running == stats.waiting == 0


def test_the_end_token_is_counted_but_not_shown(start):
    frontend, model = start("ok 猫")
    result = answer(frontend, {"skip_special_tokens": False})
    assert (result["text"], result["finish_reason"], result["token_ids"]) == ("ok 猫", "stop", [*model.script, END])
    assert "stop_reason" not in result and result["completion_tokens"] == len(model.script) + 1
    stopped = answer(frontend, {"stop_token_ids": [model.script[1]]})
    assert (stopped["text"], stopped["stop_reason"]) == ("ok", model.script[1])


def test_the_output_limit_flushes_held_text(start):
    frontend, _ = start("ok </end>x")
    result = answer(frontend, {"stop": "</end>", "max_tokens": len(frontend.inputs.tokenizer.encode("ok </en"))})
    assert (result["text"], result["finish_reason"]) == ("ok </en", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_tokens_and_usage_end_at_a_stop_string_when_the_engine_has_run_ahead(start, stream):
    frontend, model = start("ok </end>x and much more")
    call = begin(frontend, {"stop": "</end>", "logprobs": 0}, stream=stream)
    wait_until(lambda: len(model.draws) > len(model.script) and idle(frontend))
    (reply,) = replies(*call)
    (choice,), expected = reply["choices"], frontend.inputs.tokenizer.encode("ok </end>")
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("ok ", "stop", "</end>")
    assert choice["token_ids"] == [entry["id"] for entry in choice["logprobs"]] == expected
    assert reply["usage"]["completion_tokens"] == len(expected)


def test_a_stop_string_stops_the_work(start):
    frontend, model = start("a." + "b" * 400)
    model.pause_at = 5
    assert answer(frontend, {"stop": "."})["text"] == "a"
    model.resume.set()
    wait_until(lambda: idle(frontend))
    assert len(model.draws) <= 7


def test_choices_are_numbered_by_prompt_then_sample_and_prompts_count_once(start):
    frontend, model = start("ok")
    (reply,) = replies(*begin(frontend, {"n": 2, "seed": 2**64 - 1}, prompts=[[5], [6, 7, 8]], return_prompt=True))
    assert [(c["index"], c["prompt_token_ids"][0]) for c in reply["choices"]] == [(0, 5), (1, 5), (2, 6), (3, 6)]
    assert reply["usage"] == {"prompt_tokens": 4, "cached_tokens": 0, "completion_tokens": 8}
    assert {draw.seed for draw in model.draws} == {2**64 - 1, 0}


def test_one_bad_prompt_refuses_the_call_before_any_reply(start):
    frontend, _ = start("ok")
    generation, _ = begin(frontend, prompts=["fine", [1003]], stream=True)
    wait_until(lambda: idle(frontend))
    with pytest.raises(InvalidRequest, match="1003"):
        generation.read()
    assert generation.read() is None


def test_failure_and_cancellation_end_a_call_once(start):
    frontend, model = start("ok")
    model.script.append(FAIL)
    with pytest.raises(RequestError, match="overflowed"):
        answer(frontend, {"n": 2})
    model.pause_at = 1
    generation, woken = begin(frontend)
    generation.cancel()
    with pytest.raises(RequestError) as caught:
        replies(generation, woken)
    assert caught.value.kind is ErrorKind.CANCELLED and generation.read() is None


def test_unset_values_come_from_flags_then_the_checkpoint_then_the_api(folder, start):
    write_folder(folder, generation={"temperature": 0.3, "top_p": 0.8, "top_k": 7, "max_new_tokens": 2})

    def used(sampling=None, **settings):
        frontend, model = start(**settings)
        answer(frontend, sampling)
        params = model.draws[0].params
        return params.temperature, params.top_p, params.top_k, params.min_p, params.max_tokens

    assert used() == (0.3, 0.8, 7, 0, None)
    assert used(top_p=0.5, max_new_tokens=9) == (0.3, 0.5, 7, 0, 9)
    assert used({"top_p": 1, "top_k": 0, "max_tokens": 20}, top_p=0.5, max_new_tokens=9) == (0.3, 1, 0, 0, 20)
    assert used(generation_config="vllm") == (1, 1, 0, 0, None)
    write_folder(folder, generation={"top_p": 7})
    with pytest.raises(LoadError, match=r"generation_config\.json: top_p"):
        start()


def test_end_tokens_of_the_generation_config_and_of_the_tokenizer_stop(folder, start):
    write_folder(folder, generation={"eos_token_id": [0, 900]}, eos_token_id=0)
    frontend, model = start()
    for end in (900, END):
        model.script = [500, end, 501, 502]
        assert answer(frontend)["token_ids"] == [500, end]
        assert answer(frontend, {"ignore_eos": True, "max_tokens": 3})["token_ids"] == [500, end, 501]


def test_a_template_that_writes_the_start_token_gives_exactly_one(folder, start):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>")
    frontend, _ = start(chat_template="{{ bos_token }}{{ messages[0].content }}")
    expected = [0, backend.token_to_id("hi")]
    assert answer(frontend, messages=USER, return_prompt=True)["prompt_token_ids"] == expected
    assert answer(frontend, return_prompt=True)["prompt_token_ids"] == expected


@pytest.mark.parametrize(
    ("settings", "sampling", "kept"),
    [
        ({}, {"truncate_prompt_tokens": 2}, [8, 9]),
        ({"max_model_len": 5}, {"truncate_prompt_tokens": -1, "max_tokens": 2}, [7, 8, 9]),
        ({"max_input_len": 2, "truncation": "cut_end"}, {}, [5, 6]),
        ({"max_input_len": 2, "truncation": "cut_start"}, {}, [8, 9]),
    ],
)
def test_a_cut_prompt_is_reported_as_cut(start, settings, sampling, kept):
    result = answer(
        start(**settings)[0], sampling | {"prompt_logprobs": 0}, prompts=[[5, 6, 7, 8, 9]], return_prompt=True
    )
    assert result["prompt_token_ids"] == [entry["id"] for entry in result["prompt_logprobs"]] == kept


@pytest.mark.parametrize("size", [50_000, 5_000_000])
def test_of_a_hopeless_prompt_one_window_at_most_is_tokenized(start, size):
    frontend, _ = start()
    seen, encode = [], frontend.inputs.tokenizer.encode
    frontend.inputs.tokenizer.encode = lambda text, *rest: seen.append(text) or encode(text, *rest)
    with pytest.raises(InvalidRequest, match=f"prompt: .*{size} characters"):
        answer(frontend, prompts=["x" * size])
    assert sum(map(len, seen)) <= WINDOW


def test_a_folder_without_a_tokenizer_takes_only_ids(folder, start):
    (folder / "tokenizer.json").unlink()
    frontend, _ = start()
    assert answer(frontend, prompts=[[5]])["token_ids"] == [END]
    with pytest.raises(InvalidRequest, match="needs a tokenizer"):
        answer(frontend)


def test_tool_calls_are_parsed_only_when_tools_may_be_called(start):
    frontend, _ = start(CALL * 2)
    both = answer(frontend, messages=USER, tools=TOOLS)
    assert (both["text"], both["finish_reason"], len(both["tool_calls"])) == ("", "tool_calls", 2)
    one = answer(frontend, messages=USER, tools=TOOLS, parallel_tool_calls=False)
    assert (one["finish_reason"], [call["arguments"] for call in one["tool_calls"]]) == ("tool_calls", ['{"a": 1}'])
    assert answer(frontend, {"max_tokens": 30}, messages=USER, tools=TOOLS)["finish_reason"] == "length"
    assert answer(frontend, messages=USER, tools=TOOLS, tool_choice="none")["text"] == CALL * 2


@pytest.mark.parametrize(
    ("sampling", "fields", "field"),
    [
        ({}, {"images": ["aGk="]}, "image"),
        ({}, {"prompts": ["\ud800"]}, "prompt"),
        ({"n": 128}, {"prompts": ["a"] * 17}, "n"),
        ({"detokenize": False, "stop": "a"}, {}, "detokenize"),
        ({"ignore_eos": True, "structured_outputs": {"regex": "a"}}, {}, "ignore_eos"),
        ({}, {"messages": USER, "tool_choice": "required"}, "tool_choice"),
        ({}, {"messages": USER, "tools": TOOLS, "tool_choice": {"function": {"name": "sub"}}}, "tool_choice"),
        ({}, {"messages": USER, "tools": TOOLS * 2}, "tools.1.function.name"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(start, sampling, fields, field):
    with pytest.raises(InvalidRequest) as caught:
        answer(start()[0], sampling, **fields)
    assert caught.value.field == field
