"""Why a request was slow: keep-alives, the log's phases, and spans."""

import http.server
import re
import threading
from contextlib import contextmanager

import anthropic
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.llm.scripted import FAIL
from tests.servers import wait_until
from tests.serving.gateway.test_faults import USER, scripted_gateway

QUICK = {"keep_alive_seconds": 0.05}
BODIES = {
    "/v1/chat/completions": ({"messages": USER}, ": keep-alive"),
    "/v1/completions": ({"prompt": "hi"}, ": keep-alive"),
    "/v1/responses": ({"input": "hi"}, "event: response.in_progress"),
    "/v1/messages": ({"messages": USER, "max_tokens": 9}, "event: ping"),
}


@pytest.fixture
def gateway(tmp_path):
    with scripted_gateway(tmp_path, front=QUICK, max_num_seqs=1) as gateway:
        gateway.model.script = gateway.encode("Far out")
        yield gateway


def fields_of(logs, count=1):
    wait_until(lambda: sum("status=" in line for line in logs) == count)
    return [dict(re.findall(r'(\w+)=("[^"]*"|[\d.]+)', line)) for line in logs if "status=" in line]


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_waits_is_kept_alive_and_a_refusal_keeps_its_status(gateway, path):
    (body, sign), gateway.model.pause_at = BODIES[path], 0
    with httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as client:
        assert client.post(path, json=body | {"stream": True, "logit_bias": {"99999": 1}}).status_code == 400
        with client.stream("POST", path, json=body | {"stream": True}) as response:
            lines = response.iter_lines()
            assert sign in lines and sign in lines
            gateway.model.resume.set()
            assert re.search(r"\[DONE\]|message_stop|response\.completed", "".join(lines))


def test_the_sdks_read_past_keep_alives(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key="none") as claude:
        for opening, text in (
            (
                gateway.client.responses.stream(model="m", input="hi"),
                lambda each: each.get_final_response().output_text,
            ),
            (claude.messages.stream(model="m", messages=USER, max_tokens=9), lambda each: each.get_final_text()),
        ):
            gateway.model.pause_at = 0
            gateway.model.resume.clear()
            with opening as stream:  # which returns at the first keep-alive
                gateway.model.resume.set()
                assert text(stream) == "Far out"


def test_the_log_tells_the_queue_from_the_prompt(gateway, logs):
    gateway.model.pause_at = 0
    streams = [gateway.chat(stream=True) for _ in range(2)]  # each returns after 0.05 s, at its first keep-alive
    gateway.model.resume.set()
    assert all(map(list, streams))
    second, first = sorted(fields_of(logs, 2), key=lambda each: -float(each["queue"]))
    assert float(first["prompt"]) >= 0.05 and float(second["queue"]) >= 0.05
    assert {"decode", "cached_tokens", "preemptions"} <= first.keys() and "reason" not in first


def test_the_log_gives_the_reason_of_a_failure_and_no_prompt(gateway, logs):
    gateway.model.script = [5, FAIL]
    for prompt in ("secret", "secret " * 2000):
        httpx.post(f"{gateway.url}/v1/completions", json={"prompt": prompt}, trust_env=False)
    gateway.model.pause_at = 0
    gateway.chat(stream=True).close()
    failed, long, left = fields_of(logs, 3)
    assert (failed["reason"], long["reason"]) == ('"internal"', '"context_length_exceeded: prompt"')
    assert "decode" in failed and left["reason"] == '"the client left"' and float(left["prompt"]) >= 0.05
    assert not any("secret" in line for line in logs)


@contextmanager
def collector():
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            spans.extend(span for each in sent.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        finally:
            server.shutdown()


def test_spans_cover_the_phases_under_the_callers_trace(tmp_path):
    with collector() as (endpoint, spans), scripted_gateway(tmp_path, front={"traces_endpoint": endpoint}) as gateway:
        gateway.model.script = [5, 6]
        gateway.chat(max_tokens=7, extra_headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    named = {span.name.split()[0]: span for span in spans}
    whole, phases = named["chat"], [named[name] for name in ("prepare", "queue", "prompt", "decode")]
    assert whole.parent_span_id.hex() == "b" * 16 and {span.trace_id.hex() for span in spans} == {"a" * 32}
    assert {span.parent_span_id for span in phases} == {whole.span_id}
    times = [whole.start_time_unix_nano, *(span.start_time_unix_nano for span in phases), whole.end_time_unix_nano]
    assert times == sorted(times)
    values = {each.key: each.value for each in whole.attributes}
    assert (values["gen_ai.usage.output_tokens"].int_value, values["gen_ai.request.max_tokens"].int_value) == (3, 7)
    assert values["gen_ai.response.finish_reasons"].array_value.values[0].string_value == "stop"
