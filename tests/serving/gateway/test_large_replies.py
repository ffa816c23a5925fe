"""A reply's size is bounded, and a large one is put together while the server goes on answering."""

import asyncio
import json
import threading

import httpx
import pytest

from halimede.protocol import wire
from halimede.serving.dialects.openai.chat import ChatCompletions
from halimede.serving.gateway.app import create_app
from halimede.serving.gateway.local import LocalClient
from tests.llm.scripted import scripted_engine, write_folder

CHAT = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


@pytest.fixture
def gateway(tmp_path):
    """Runs a coroutine with a client of the gateway."""
    engine, _ = scripted_engine(write_folder(tmp_path))

    async def run(use):
        transport = httpx.ASGITransport(create_app(LocalClient(engine)))
        async with httpx.AsyncClient(transport=transport, base_url="http://gateway") as client:
            return await use(client)

    yield lambda use: asyncio.run(run(use))
    engine.close()


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("chat/completions", CHAT | {"n": 128, "max_tokens": 768}, "top_logprobs"),
        ("completions", {"prompt": [5] * 1000, "n": 128, "prompt_logprobs": 20, "stream": True}, "prompt_logprobs"),
    ],
)
def test_too_large_a_reply_is_refused_before_any_work(gateway, route, body, param):
    response = gateway(lambda client: client.post(f"/v1/{route}", json=body))
    assert response.status_code == 400 and response.json()["error"]["param"] == param
    assert "and the limit is 1600000" in response.json()["error"]["message"]


def test_without_max_tokens_the_output_ends_where_the_reply_is_full(gateway, monkeypatch):
    monkeypatch.setattr("halimede.llm.reply_size.MAX_LOGPROBS", 21 * 2 * 10)
    choices = gateway(lambda client: client.post("/v1/chat/completions", json=CHAT | {"n": 2})).json()["choices"]
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [(10, "length")] * 2
    streamed = CHAT | {"n": 2, "max_tokens": 11, "stream": True}
    assert gateway(lambda client: client.post("/v1/chat/completions", json=streamed)).status_code == 200


def test_health_is_answered_while_a_large_reply_is_written(gateway, monkeypatch):
    writing, answered, entry = threading.Event(), threading.Event(), ChatCompletions._entry

    def slow_entry(writer, token):
        writing.set()
        assert answered.wait(10)
        return entry(writer, token)

    async def use(client):
        large = asyncio.create_task(client.post("/v1/chat/completions", json=CHAT | {"n": 8, "max_tokens": 500}))
        await asyncio.to_thread(writing.wait, 60)
        assert (await client.get("/health")).status_code == 200
        answered.set()
        return await large

    monkeypatch.setattr(ChatCompletions, "_entry", slow_entry)
    assert [len(each["logprobs"]["content"]) for each in gateway(use).json()["choices"]] == [500] * 8


def test_a_large_reply_crosses_the_wire_unchanged():
    score = {"id": 1, "text": "é", "logprob": -0.1, "rank": 1}
    choice = {"index": 0, "text": "", "token_ids": list(range(9000)), "logprobs": [score | {"top": [score]}] * 9000}
    reply = {"choices": [choice] * 2, "usage": {"prompt_tokens": 1}, "final": True}
    data = wire.encode_response(reply)
    assert json.loads(data) == {"version": 1, **reply} and wire.decode_response(data) == reply


def test_a_large_reply_comes_through_triton_in_parts(tiny_server):
    large = {"prompt": [5] * 900, "n": 4, "max_tokens": 40, "echo": True, "logprobs": 20, "ignore_eos": True}
    before = tiny_server.settled_metric("halimede_responses_total")
    choices = httpx.post(f"{tiny_server.url}/v1/completions", json=large, timeout=120).json()["choices"]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [940] * 4
    assert tiny_server.settled_metric("halimede_responses_total") - before >= 3 + 2  # parts, and the metric's own calls
