"""Every route, driven by the official SDK through the real Triton server."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from halimede import cli
from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, RequestError
from halimede.protocol.params import SamplingParams
from halimede.serving.client import Client
from tests.servers import fetch, halimede_serve, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of /v1/completions

USER = [{"role": "user", "content": "Name a colour."}]
ENDLESS = {"ignore_eos": True}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 8}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
TREE = record(value={"type": "boolean"}, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(colour={"enum": ["red", "绿", 'a "b"', 3, None]}, fixed={"const": {"a": [1]}}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    record(place=record(x={"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}, y={"enum": [[], [1]]})),
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    {"anyOf": [record(kind={"const": "cat"}, lives=SMALL), record(kind={"const": "dog"}, good={"type": "boolean"})]},
    {"type": "array", "prefixItems": [WORD, {"type": ["boolean", "null"]}], "items": False, "minItems": 2},
    record(must={"type": "boolean"}, may=WORD, 也许=SMALL) | {"required": ["must"]},
    {"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 5}]},
]
TOOLS = [
    {"type": "function", "function": {"name": "get_age", "parameters": SCHEMAS[0]}},
    {"type": "function", "function": {"name": "get_time"}},
]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model


@pytest.fixture(scope="module")
def server(model):
    flags = ("--served-model-name=llm", "--api-key=secret", "--max-model-len=512", "--scheduling-policy=priority")
    with halimede_serve(model, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0, timeout=300) as client:
        yield client


@pytest.fixture(scope="module")
def root(server, client):
    return client.with_options(base_url=server.url)


@pytest.fixture(scope="module")
def tokenizer(model):
    return load_tokenizer(find_model(EngineConfig(model=str(model))))


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "llm", "messages": USER, "max_tokens": 12, "seed": 1} | fields)


def complete(client, **fields):
    return client.completions.create(**{"model": "llm", "prompt": "Once upon", "max_tokens": 12, "seed": 1} | fields)


def token_ids(client, **extra):
    return complete(client, extra_body={"return_token_ids": True} | ENDLESS | extra).choices[0].token_ids


def test_models_health_and_metrics(server, client, root):
    for base in (client, root):
        assert [(card.id, card.max_model_len) for card in base.models.list()] == [("llm", 512)]
        assert chat(base).model == "llm"
    assert client.models.retrieve("llm").id == "llm"
    assert root.get("/health", cast_to=object) == {"status": "healthy"}
    wait_until(lambda: re.search(r"halimede_generated_tokens_total\S* [1-9]", root.get("/metrics", cast_to=str)))


def test_a_wrong_key_is_401_and_a_wrong_model_404(server, client):
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="secret2"))
    for path in ("/v1/models", "/models", "/metrics", "/tokenize", "/health/"):
        assert fetch(server.url + path)[0] == 401
    assert fetch(f"{server.url}/health")[0] == 200
    for ask in (lambda: chat(client, model="gpt-4"), lambda: client.models.retrieve("gpt-4")):
        with pytest.raises(openai.NotFoundError, match="gpt-4"):
            ask()


def test_tokenize_and_detokenize(root, tokenizer):
    text = "the 猫 🐈"
    reply = root.post("/tokenize", cast_to=object, body={"model": "llm", "prompt": text, "return_token_strs": True})
    assert reply["tokens"] == tokenizer.encode(text) and reply["count"] == len(reply["token_strs"])
    assert root.post("/detokenize", cast_to=object, body={"tokens": reply["tokens"]}) == {"prompt": text}
    assert root.post("/tokenize", cast_to=object, body={"messages": USER})["count"] == chat(root).usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="tokens: -1"):
        root.post("/detokenize", cast_to=object, body={"tokens": [-1]})


def test_a_chat_stream_joins_to_the_whole_reply(client):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 3, "max_completion_tokens": 40, "extra_body": ENDLESS}
    whole = chat(client, **fields)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **fields)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [entry for piece in pieces for entry in piece.logprobs.content] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    assert last.choices == [] and last.usage.completion_tokens == whole.usage.completion_tokens == 80


def test_chat_has_no_tiny_default_limit_and_exact_usage(client):
    three = chat(client, max_tokens=3, extra_body=ENDLESS)
    assert (three.choices[0].finish_reason, three.usage.completion_tokens) == ("length", 3)
    assert chat(client, max_tokens=None, extra_body=ENDLESS).usage.total_tokens == 512


def test_lists_of_prompts_and_token_ids(client, tokenizer):
    texts = ["Once upon", "The end"]
    alone = [complete(client, prompt=text).choices[0].text for text in texts]
    assert complete(client, prompt=tokenizer.encode(texts[1])).choices[0].text == alone[1]
    for prompts in (texts, [tokenizer.encode(text) for text in texts]):
        assert [choice.text for choice in complete(client, prompt=prompts, n=2).choices[::2]] == alone
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(complete(client, stream=True, echo=True, stream_options=options))
    assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == texts[0] + alone[0]
    assert all(chunk.usage.completion_tokens for chunk in chunks)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_a_prompt_as_lm_evaluation_harness_does(client, max_tokens):
    prefix = list(range(300, 340))
    made = complete(client, prompt=prefix, temperature=0, logprobs=1, extra_body={"return_token_ids": True} | ENDLESS)
    prompt = prefix + made.choices[0].token_ids
    scores = complete(client, prompt=[prompt], echo=True, logprobs=1, max_tokens=max_tokens).choices[0].logprobs
    assert len(scores.tokens) == len(prompt) + max_tokens and scores.token_logprobs[0] is None
    scored = slice(len(prefix), len(prompt))
    assert scores.token_logprobs[scored] == pytest.approx(made.choices[0].logprobs.token_logprobs, abs=1e-2)
    assert scores.token_logprobs[scored] == [max(top.values()) for top in scores.top_logprobs[scored]]


def test_sampling_fields_take_effect(client):
    plain, greedy = token_ids(client), token_ids(client, temperature=0)
    assert plain == token_ids(client, priority=3) != greedy and plain != token_ids(client, seed=2)
    assert greedy == token_ids(client, top_k=1) == token_ids(client, min_p=1) == token_ids(client, top_p=1e-6)
    assert token_ids(client, logit_bias={"700": 100}) == [700] * 12
    for penalty in ("frequency_penalty", "presence_penalty"):
        assert token_ids(client, max_tokens=60, **{penalty: -2}) != token_ids(client, max_tokens=60)
    assert token_ids(client, max_tokens=60, repetition_penalty=0.5) != token_ids(client, max_tokens=60)
    assert len(token_ids(client, ignore_eos=False, logit_bias={"2": 100}, min_tokens=4)) == 5


def test_stop_strings(client):
    fields = {"extra_body": {"guided_choice": ["one, two. three"]}, "max_tokens": 30}
    choice = complete(client, stop=["o. t", "zzz"], **fields).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("one, tw", "stop", "o. t")
    assert "".join(chunk.choices[0].text for chunk in complete(client, stop="o. t", stream=True, **fields)) == "one, tw"


def test_cached_tokens_are_counted_within_a_salt(client):
    def cached(salt):
        usage = complete(client, prompt=list(range(400, 440)), max_tokens=1, extra_body={"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_100_samples_over_10_schemas_are_valid(client):
    def sample(seed):
        schema = SCHEMAS[seed % 10]
        shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}
        choice = chat(client, response_format=shape, seed=seed, max_tokens=400).choices[0]
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
        return choice.message.content

    with ThreadPoolExecutor(25) as pool:
        assert len(set(pool.map(sample, range(100)))) > 50


def test_other_output_shapes(client, tokenizer):
    class Verdict(pydantic.BaseModel):
        sure: bool
        colour: Literal["red", "blue"]

    parsed = client.chat.completions.parse(model="llm", messages=USER, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {str(tokenizer.token_id(piece)): 100 for piece in '"}:'}
    choice = chat(client, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=400).choices[0]
    assert isinstance(json.loads(choice.message.content), dict)
    for choice in complete(client, n=4, extra_body={"structured_outputs": {"regex": "[0-9]{3}-(a|bc)"}}).choices:
        assert re.fullmatch("[0-9]{3}-(a|bc)", choice.text)


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "get_age"}}])
def test_a_forced_tool_is_called_with_valid_arguments(client, tool_choice):
    fields = {"model": "llm", "messages": USER, "tools": TOOLS, "tool_choice": tool_choice, "seed": 1, "n": 4}
    fields |= {"parallel_tool_calls": tool_choice != "required"}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices
    for whole, joined in zip(client.chat.completions.create(**fields).choices, streamed, strict=True):
        (call,), (same,) = whole.message.tool_calls, joined.message.tool_calls
        assert (whole.finish_reason, joined.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
        assert (call.function.name, call.function.arguments) == (same.function.name, same.function.arguments)
        named = tool_choice != "required" or call.function.name == "get_age"
        assert call.function.name == ("get_age" if named else "get_time")
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[0] if named else {"const": {}})
    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    assert chat(client, messages=[*USER, whole.message, result]).usage.prompt_tokens > chat(client).usage.prompt_tokens


@pytest.mark.parametrize("text", ["word " * 600, "word " * 1_000_000], ids=["long", "5 MB"])
def test_a_prompt_that_is_too_long_is_400_before_any_event(server, client, text):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, messages=[{"role": "user", "content": text}], stream=True)
    assert caught.value.param == "messages" and fetch(f"{server.url}/health")[0] == 200


def test_a_client_that_leaves_cancels_its_work_in_triton(server, client):
    cancelled = r'halimede_requests_total\S*outcome="cancelled"\S* [1-9]'
    with complete(client, stream=True, n=128, max_tokens=500, extra_body=ENDLESS) as stream:
        next(stream)
    wait_until(lambda: re.search(cancelled, fetch(server.metrics)[1]))


def test_the_grpc_client(server, client, tokenizer):
    with Client(server.grpc) as triton:
        assert (triton.model, triton.describe()["max_model_len"]) == ("llm", 512)
        assert triton.tokenize(["a b", "猫"]) == [tokenizer.encode("a b"), tokenizer.encode("猫")]
        assert triton.detokenize(triton.tokenize_chat(USER)).endswith("<|im_start|>assistant\n")
        call = schema.GenerateRequest(
            prompts=["Once upon"], sampling=SamplingParams(seed=1, max_tokens=12), stream=True
        )
        assert "".join(reply["choices"][0]["text"] for reply in triton.call(call)) == complete(client).choices[0].text
        with pytest.raises(InvalidRequest, match="prompt: is empty"):
            triton.ask(schema.GenerateRequest(prompts=[[]]))
    with Client(server.grpc, "other") as triton, pytest.raises(RequestError, match=r"other \(ready: llm\)"):
        triton.describe()


def test_chat_in_the_terminal_against_the_server(server, client, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(USER[0]["content"]))
    assert cli.main(["chat", "--url", server.grpc, "--seed", "1", "--max-new-tokens", "12"]) == 0
    assert capsys.readouterr().out == chat(client).choices[0].message.content + "\n"
