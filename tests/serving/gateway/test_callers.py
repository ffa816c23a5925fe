"""What one caller of the gateway can learn of another, or do to another."""

import json
import socket
import time

import httpx
import pytest
from loguru import logger

from halimede.serving.gateway.local import LocalClient
from tests.llm.scripted import scripted_engine, write_folder
from tests.servers import wait_until
from tests.serving.gateway.test_faults import USER, scripted_gateway, serve

SECRET = "the launch code is on the second page of the blue folder " * 4


def post(gateway, path="/v1/completions", key=None, headers=None, **body):
    headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
    return httpx.post(gateway.url + path, json=body, headers=headers, trust_env=False, timeout=60)


def cached(gateway, key, **more):
    return post(gateway, key=key, prompt=SECRET, **more).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_keys_share_no_prompts_but_one_key_does_across_servers(tmp_path):
    engine, _ = scripted_engine(write_folder(tmp_path))
    with serve(LocalClient(engine), api_keys=["a", "b"]) as one, serve(LocalClient(engine), api_keys=["c", "a"]) as two:
        assert [cached(one, "a"), cached(one, "b"), cached(two, "c"), cached(one, "a", cache_salt="x")] == [0] * 4
        assert cached(two, "a") == cached(one, "b") == cached(two, "a", cache_salt="x") > 0
        reply = post(one, "/v1/messages", headers={"x-api-key": "b"}, model="m", messages=USER, max_tokens=1)
        assert reply.status_code == 200
    with serve(LocalClient(engine), api_keys=["a", "b"], share_prefix_cache=True) as shared:
        assert cached(shared, "a") == 0 < cached(shared, "b")
    engine.close()


@pytest.mark.parametrize(("settings", "status"), [({}, 400), ({"scheduling_policy": "priority"}, 200)])
def test_a_priority_needs_the_operators_consent(tmp_path, settings, status):
    with scripted_gateway(tmp_path, **settings) as gateway:
        reply = post(gateway, prompt="hi", priority=-999)
        assert reply.status_code == status and (status == 200 or "--scheduling-policy priority" in reply.text)
        assert post(gateway, prompt="hi", priority=0).status_code == 200


@pytest.mark.parametrize("logs", [False, True])
def test_prompts_and_outputs_are_logged_only_when_asked(tmp_path, logs):
    lines, settings = [], {"enable_log_requests": True, "enable_log_outputs": True, "max_log_len": 20} if logs else {}
    sink = logger.add(lines.append, format="{message}")
    with scripted_gateway(tmp_path, **settings) as gateway:
        gateway.model.script = gateway.encode("the\nanswer")
        messages = [{"role": "user", "content": "a\nsecret question, at some length"}]
        post(gateway, "/v1/chat/completions", headers={"X-Request-Id": "r1"}, messages=messages, stream=True)
        post(gateway, headers={"X-Request-Id": "r2"}, prompt=[5, 99999], cache_salt="a secret salt")
    logger.remove(sink)
    logged = {line.partition(": ")[0]: json.loads(line.partition(": ")[2]) for line in lines if line.startswith("Req")}
    assert "salt" not in "".join(lines) and all(line.count("\n") == 1 for line in lines)
    if not logs:
        assert not logged and "secret" not in "".join(lines)
        return
    assert logged['Request "r1" received']["messages"] == [{"role": "user", "content": "a\nsecret question, a"}]
    assert [(c["text"], c["finish_reason"]) for c in logged['Request "r1" gave']["choices"]] == [
        ("the\nanswer", "stop")
    ]
    assert logged['Request "r2" received']["prompts"] == [[5, 99999]]
    assert "outside the vocabulary" in logged['Request "r2" gave']["error"]


HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n"


@pytest.mark.parametrize(
    ("sent", "drips", "answer"),
    [
        (b"", False, b""),
        (HEAD, False, b"HTTP/1.1 408"),
        (HEAD + b"\r\n{", False, b"HTTP/1.1 408"),
        (HEAD + b"\r\n{", True, b"HTTP/1.1 408"),
        (HEAD.replace(b"v1/completions", b"nowhere") + b"\r\n{", True, b"HTTP/1.1 404"),
        (HEAD + b"X: " + b"x" * (1 << 20), False, b"HTTP/1.1 431"),
    ],
    ids=["nothing", "half a head", "half a body", "a drip", "a drip after the refusal", "an endless head"],
)
def test_a_stalled_upload_is_closed_and_a_slow_reply_is_not(tmp_path, monkeypatch, sent, drips, answer):
    monkeypatch.setattr("halimede.serving.gateway.connection.UPLOAD_SECONDS", 0.3)
    with scripted_gateway(tmp_path) as gateway, socket.create_connection(("127.0.0.1", gateway.port)) as stalled:
        gateway.model.script, gateway.model.pause_at = [500, 500], 1
        stream, received = gateway.complete(stream=True), b""
        stalled.sendall(sent)
        stalled.settimeout(0.1)
        for _ in range(90):
            try:
                stalled.sendall(b" " * drips)
                received += (data := stalled.recv(4096))
            except TimeoutError:
                continue
            except ConnectionError:
                data = b""
            if not data:
                break
        assert (data, received[:12]) == (b"", answer)
        wait_until(gateway.model.paused.is_set)
        time.sleep(0.4)
        gateway.model.resume.set()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "stop"
