"""The gateway in process, over a model that follows a script: exact replies, and everything that goes wrong."""

import http.client
import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest

from halimede.processing.replies.parser import HELD_CHARACTERS
from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol.errors import LoadError
from halimede.serving.client import AsyncClient
from halimede.serving.gateway.app import create_app
from halimede.serving.gateway.http import MAX_BODY_BYTES
from halimede.serving.gateway.local import LocalClient
from halimede.serving.gateway.server import make_server
from halimede.serving.gateway.settings import GatewaySettings, api_keys
from tests.llm.scripted import FAIL, scripted_engine, write_folder
from tests.servers import fetch, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the SDK says of /v1/completions

USER = [{"role": "user", "content": "hi"}]


@contextmanager
def serve(backend, metrics_url=None, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, server = (
            listener.getsockname()[1],
            make_server(create_app(backend, GatewaySettings(**settings), metrics_url)),
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{port}"
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60) as client:
                yield SimpleNamespace(port=port, url=url, client=client)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def scripted_gateway(folder, api_keys=(), front=(), **settings):
    engine, model = scripted_engine(folder if (folder / "config.json").exists() else write_folder(folder), **settings)
    tokenizer = load_tokenizer(folder)
    with serve(LocalClient(engine), api_keys=api_keys, **dict(front)) as gateway:
        gateway.engine, gateway.model, gateway.encode = engine, model, tokenizer.encode
        gateway.complete = lambda **fields: gateway.client.completions.create(**{"model": "m", "prompt": "hi"} | fields)
        gateway.chat = lambda **f: gateway.client.chat.completions.create(**{"model": "m", "messages": USER} | f)
        try:
            yield gateway
        finally:
            model.resume.set()
            engine.close()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with scripted_gateway(tmp_path_factory.mktemp("model"), max_num_seqs=1, max_queue_size=1) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared):
    shared.model.__init__()
    yield shared
    shared.model.resume.set()
    wait_until(lambda: not (stats := shared.engine.stats()).running and not stats.waiting)


def post(gateway, body, path="/v1/completions", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=60)
    connection.request("POST", path, body, headers)
    return connection


def test_echo_with_logprobs_of_characters_that_span_tokens(gateway):
    gateway.model.script = gateway.encode("é!")
    choice = gateway.complete(prompt="hi a b", echo=True, logprobs=2, max_tokens=3).choices[0]
    assert choice.text == "hi a bé!"
    assert choice.logprobs.tokens[-3:] == [r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert choice.logprobs.text_offset == [0, 2, 4, 6, 6, 7]
    assert choice.logprobs.token_logprobs == [None, -2, -2, -1, -1, -1]
    assert choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[-1] == {"#": -0.5, "$": -9999, "!": -1}
    entries = gateway.chat(logprobs=True, max_tokens=3).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"


def test_tool_calls_stream_in_pieces_that_the_sdk_joins(gateway):
    call, long = '<tool_call>\n{"name": "add", "arguments": %s}\n</tool_call>\n', f'{{"{"a" * HELD_CHARACTERS}": 1}}'
    gateway.model.script = gateway.encode("Sure.\n" + call % long + call % '{"a": 2}')
    gateway.model.pause_at = len(gateway.encode("Sure.\n" + (call % long).partition("1")[0]))
    tools = [{"type": "function", "function": {"name": "add"}}]
    with gateway.client.chat.completions.stream(model="m", messages=USER, tools=tools) as stream:
        for event in stream:
            if event.type == "tool_calls.function.arguments.delta":
                gateway.model.resume.set()  # so the rest comes only after part of the arguments has arrived
        streamed = stream.get_final_completion().choices[0]
    for choice in (streamed, gateway.chat(tools=tools).choices[0]):
        assert (choice.message.content, choice.finish_reason) == ("Sure.", "tool_calls")
        calls = choice.message.tool_calls
        assert [(c.function.name, c.function.arguments) for c in calls] == [("add", long), ("add", '{"a": 2}')]
        assert calls[0].id != calls[1].id


def test_a_failure_mid_stream_makes_the_sdk_raise(gateway):
    gateway.model.script, gateway.model.pause_at = [*gateway.encode("ok"), FAIL], 1
    stream = gateway.chat(stream=True)
    assert next(stream).choices[0].delta.content == "ok"
    gateway.model.resume.set()
    with pytest.raises(openai.APIError, match="overflowed"):
        list(stream)
    with pytest.raises(openai.InternalServerError, match="overflowed"):
        gateway.chat()


def test_a_failed_response_stream_gives_the_error_and_then_ends_once(gateway):
    gateway.model.script, gateway.model.pause_at = [*gateway.encode("ok"), FAIL], 1
    response = post(gateway, '{"input": "hi", "stream": true}', "/v1/responses").getresponse()
    gateway.model.resume.set()
    events = [json.loads(line[6:]) for line in response if line.startswith(b"data: ")]
    *before, error, failed = events
    assert (error["type"], failed["type"], failed["response"]["status"]) == ("error", "response.failed", "failed")
    assert "overflowed" in error["message"] and failed["response"]["error"]["message"] == error["message"]
    assert {event["response"]["status"] for event in before if "response" in event} == {"in_progress"}
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(gateway, stream):
    gateway.model.script, gateway.model.pause_at = [500] * 900, 3
    connection = post(gateway, json.dumps({"prompt": "hi", "stream": stream}))
    assert gateway.model.paused.wait(60)
    connection.close()
    wait_until(lambda: all(job.abort for job in gateway.engine._queue.open.values()))
    gateway.model.resume.set()
    wait_until(lambda: not gateway.engine.stats().running)
    assert len(gateway.model.draws) <= 5


def test_a_full_queue_is_429_and_a_deadline_is_504(gateway):
    gateway.model.pause_at = 0
    running = post(gateway, '{"prompt": "hi"}')
    assert gateway.model.paused.wait(60)
    status, text = fetch(f"{gateway.url}/v1/completions", {"prompt": "hi", "timeout": 0.01})
    assert (status, json.loads(text)["error"]["code"]) == (504, "deadline_exceeded")
    waiting = post(gateway, '{"prompt": "hi"}')
    wait_until(lambda: gateway.engine.stats().waiting)
    with pytest.raises(openai.RateLimitError) as caught:
        gateway.complete(stream=True)
    assert caught.value.response.headers["retry-after"] == "1"
    assert "halimede_requests_waiting 1.0\n" in fetch(f"{gateway.url}/metrics")[1]
    gateway.model.resume.set()
    assert running.getresponse().status == waiting.getresponse().status == 200


def test_an_engine_that_is_down_is_503(tmp_path):
    with scripted_gateway(tmp_path) as gateway:
        assert fetch(f"{gateway.url}/health")[0] == 200
        gateway.engine.close()
        assert fetch(f"{gateway.url}/health")[0] == fetch(f"{gateway.url}/v1/completions", {"prompt": "hi"})[0] == 503


def test_health_waits_for_the_last_port_that_triton_opens(gateway):
    with socket.socket() as metrics:
        metrics.bind(("127.0.0.1", 0))
        port = metrics.getsockname()[1]
        with serve(LocalClient(gateway.engine), metrics_url=f"http://127.0.0.1:{port}/metrics") as front:
            status, text = fetch(f"{front.url}/health")
            assert status == 503 and f"port {port} is not open" in text
            metrics.listen()
            assert fetch(f"{front.url}/health")[0] == 200


def test_a_triton_that_is_down_is_503():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with serve(AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}")) as gateway:
            assert fetch(f"{gateway.url}/health")[0] == 503
            assert fetch(f"{gateway.url}/v1/completions", {"prompt": "hi"})[0] == 503


def test_a_body_past_the_limit_is_413_whether_or_not_it_says_its_length(gateway):
    assert post(gateway, None, **{"Content-Length": str(MAX_BODY_BYTES + 1)}).getresponse().status == 413
    response = post(gateway, iter([b" " * 2**20] * (MAX_BODY_BYTES // 2**20) + [b"{}"])).getresponse()
    assert response.status == 413 and str(MAX_BODY_BYTES) in json.load(response)["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_400(gateway, body):
    response = post(gateway, body).getresponse()
    assert (response.status, json.load(response)["error"]["param"]) == (400, "body")


def test_unknown_routes_and_methods_have_the_error_shape(gateway):
    for path, expected in (("/v1/audio/speech", 404), ("/v1/completions", 405)):
        status, text = fetch(gateway.url + path)
        assert (status, set(json.loads(text)["error"])) == (expected, {"message", "type", "param", "code"})


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        ("complete", {"prompt": ""}, "prompt"),
        ("complete", {"prompt": []}, "prompt"),
        ("complete", {"prompt": [1, "a"]}, "prompt"),
        ("complete", {"prompt": [-1]}, "prompt"),
        ("complete", {"prompt": [5] * 1024, "stream": True}, "prompt"),
        ("complete", {"suffix": "x"}, "suffix"),
        ("complete", {"best_of": 2}, "best_of"),
        ("complete", {"logit_bias": {"1003": 1}}, "logit_bias"),
        ("complete", {"tools": [{}]}, "tools"),
        ("complete", {"guided_regex": "(a"}, "guided_regex"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": "a b" * 900}], "stream": True}, "messages"),
        ("chat", {"temperature": -1}, "temperature"),
        ("chat", {"max_completion_tokens": -1}, "max_completion_tokens"),
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("chat", {"web_search_options": {}}, "web_search_options"),
        ("chat", {"modalities": ["audio"]}, "modalities"),
        ("chat", {"reasoning_effort": "some"}, "reasoning_effort"),
        ("chat", {"chat_template": "{{ 1 }}"}, "chat_template"),
        ("chat", {"tool_choice": "sometimes"}, "tool_choice"),
        ("chat", {"stream_options": {"colour": 1}}, "stream_options.colour"),
        ("chat", {"response_format": {"type": "yaml"}}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
        ),
        ("chat", {"response_format": {"type": "json_object"}, "guided_choice": ["a"]}, "response_format"),
    ],
)
def test_a_bad_field_is_400_by_name(gateway, api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        getattr(gateway, api)(extra_body=fields)
    assert caught.value.param == param


def test_no_value_in_any_field_is_a_server_error(gateway):
    names = [*openai.types.chat.completion_create_params.CompletionCreateParamsStreaming.__annotations__]
    names += [
        "prompt",
        "echo",
        "best_of",
        "tokens",
        "structured_outputs",
        "guided_json",
        "chat_template_kwargs",
        "self",
    ]
    routes = {"/v1/chat/completions": {"messages": USER}, "/v1/completions": {"prompt": "hi"}}
    routes |= {"/tokenize": {"messages": USER}, "/detokenize": {"tokens": [5]}}
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=60)
    for path, body in routes.items():
        for name in names:
            for value in (False, 10**30, "x", [[]], [{"type": []}], {"type": {}, "function": 1}):
                connection.request("POST", path, json.dumps(body | {name: value}))
                response = connection.getresponse()
                text = response.read()
                assert response.status in (200, 400), (path, name, value, text)


def test_fields_that_ask_for_nothing_are_taken(gateway):
    routed = {"no_stop_trim": False, "return_hidden_states": False, "verbosity": "low", "prompt_cache_retention": "24h"}
    idle = routed | {
        "store": True,
        "user": "u",
        "metadata": {"a": "b"},
        "audio": None,
        "use_beam_search": False,
        "tools": [],
    }
    assert gateway.chat(extra_body=idle | {"response_format": {"type": "text"}}).choices[0].finish_reason == "stop"


def test_keys_come_from_the_flag_then_the_environment_and_are_never_empty(monkeypatch):
    monkeypatch.delenv("HALIMEDE_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert (api_keys(None), api_keys(["a", "b"])) == (["old"], ["a", "b"])
    with pytest.raises(LoadError, match="api_key"):
        api_keys([""])
