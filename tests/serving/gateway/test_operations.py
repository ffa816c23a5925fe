"""What a fleet's tools ask of the gateway: probes, ids, the access log, metrics, CORS, TLS and rendering."""

import json
import re
import ssl
import subprocess

import httpx
import pytest
from loguru import logger
from prometheus_client.parser import text_string_to_metric_families

from halimede import __version__, cli
from halimede.serving.client import AsyncClient
from halimede.serving.gateway.local import LocalClient
from tests.llm.scripted import scripted_engine, write_folder
from tests.servers import free_ports, halimede_serve, wait_until
from tests.serving.gateway.test_faults import USER, serve

ORIGIN = "https://app.example"
CORS = {"allow_origins": [ORIGIN], "allow_methods": ["*"], "allow_headers": ["*"]}


@pytest.fixture
def gateway(tmp_path):
    engine, model = scripted_engine(write_folder(tmp_path), served_model_name="a", served_model_aliases=["b"])
    model.script, lines = [500, 501, 502], []
    sink = logger.add(lines.append, format="{message}", filter="halimede.serving.gateway.access")
    with (
        serve(LocalClient(engine), api_keys=["key"], cors=CORS, root_path="/proxy") as served,
        httpx.Client(base_url=served.url, headers={"Authorization": "Bearer key"}, trust_env=False) as client,
    ):
        client.lines, client.model = lines, model
        yield client
    logger.remove(sink)
    model.resume.set()
    engine.close()


def samples(text):
    families = list(text_string_to_metric_families(text))
    assert len({family.name for family in families}) == len(families)  # Prometheus refuses a name that comes twice
    return [sample for family in families for sample in family.samples]


def total(text, name, **labels):
    return sum(each.value for each in samples(text) if each.name == name and labels.items() <= each.labels.items())


def test_liveness_is_apart_from_readiness():
    with serve(AsyncClient(f"127.0.0.1:{free_ports(1)[0]}"), api_keys=["key"]) as gateway:
        statuses = [
            httpx.get(gateway.url + path, trust_env=False).status_code for path in ("/live", "/health", "/ping")
        ]
    assert statuses == [200, 503, 503]


def test_small_routes_and_several_names(gateway):
    assert gateway.post("/ping").status_code == gateway.get("/proxy/health").status_code == 200
    assert gateway.get("/version").json() == {"version": __version__}
    assert gateway.get("/get_load").json()["load"] == 0
    assert [card["id"] for card in gateway.get("/v1/models").json()["data"]] == ["a", "b"]
    assert gateway.post("/proxy/v1/completions", json={"model": "b", "prompt": "hi"}).json()["model"] == "b"
    assert gateway.post("/proxy/v1/completions", json={}, headers={"Authorization": ""}).status_code == 401


def test_an_id_is_returned_and_logged_as_text_and_the_prompt_is_not(gateway):
    identity = 'a" status=500 {x} <red>\t\\n é'.encode()
    body = {"messages": [{"role": "user", "content": "a secret"}], "stream": True}
    response = gateway.post("/v1/chat/completions?key=secret", json=body, headers={"X-Request-Id": identity})
    assert dict(response.headers.raw)[b"x-request-id"] == identity
    (line,) = wait_until(lambda: gateway.lines)
    quoted = re.escape(json.dumps(identity.decode()))
    fields = r'model="a" prompt_tokens=\d+ cached_tokens=0 output_tokens=4 first_token=[\d.]+s total=[\d.]+s'
    fields += r" prepare=[\d.]+s queue=[\d.]+s prompt=[\d.]+s decode=[\d.]+s preemptions=0"
    assert re.fullmatch(rf'POST "/v1/chat/completions" status=200 id={quoted} client=127.0.0.1 {fields}\n', line)
    assert len(gateway.get("/nowhere").headers["x-request-id"]) == 32
    assert "limit is 256" in gateway.get("/v1/models", headers={"X-Request-Id": "x" * 257}).text


def test_metrics_have_vllms_names(gateway):
    for body in ({"prompt": "hi", "n": 2}, {"prompt": [5] * 40, "max_tokens": 2}, {"prompt": [5] * 40}, {"top_p": 7}):
        gateway.post("/v1/completions", json=body)
    gateway.model.pause_at = 1
    with gateway.stream("POST", "/v1/completions", json={"prompt": "hi", "stream": True}):
        pass
    wait_until(lambda: any("status=499" in line for line in gateway.lines))
    text = gateway.get("/metrics").text
    reasons = {
        name: total(text, "vllm:request_success_total", finished_reason=name) for name in ("stop", "length", "abort")
    }
    assert reasons == {"stop": 3, "length": 1, "abort": 1}
    assert total(text, "vllm:prefix_cache_hits_total", model_name="a", engine="0") == 32
    assert total(text, "vllm:inter_token_latency_seconds_count") == 3 + 3 + 1 + 3
    assert total(text, "vllm:request_generation_tokens_sum") == 8 + 2 + 4
    assert total(text, "vllm:request_prompt_tokens_bucket", le="20.0") == 1
    assert total(text, "vllm:cache_config_info", block_size="16", num_gpu_blocks="4096") == 1
    seconds = {name: total(text, f"vllm:request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode")}
    assert min(seconds.values()) > 0 and sum(seconds.values()) < total(text, "vllm:e2e_request_latency_seconds_sum")
    statuses = [
        total(text, "http_requests_total", handler="/v1/completions", code=code) for code in ("200", "400", "499")
    ]
    assert statuses == [3, 1, 1] and total(text, "http_requests_total", status="4xx") == 2


def test_cors_answers_only_its_origins_and_needs_no_key(gateway):
    for origin, status in ((ORIGIN, 200), ("https://other.example", 400)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        assert gateway.options("/v1/completions", headers=headers).status_code == status
    assert gateway.get("/v1/models", headers={"Origin": ORIGIN}).headers["access-control-allow-origin"] == ORIGIN


def test_render_gives_the_tokens_that_the_request_runs_on(gateway):
    more = {"return_token_ids": True, "truncate_prompt_tokens": 5, "n": 2}
    for route, body in (("chat/completions", {"messages": USER}), ("completions", {"prompt": ["hi there you", [7]]})):
        rendered = gateway.post(f"/v1/{route}/render", json=body | more).json()
        ran = [each["prompt_token_ids"] for each in gateway.post(f"/v1/{route}", json=body | more).json()["choices"]]
        assert [each["token_ids"] for each in (rendered if "prompt" in body else [rendered])] == ran[::2]
    wanted = gateway.post("/tokenize", json={"messages": USER}).json()["tokens"]
    assert gateway.post("/v1/responses/render", json={"input": "hi"}).json()["token_ids"] == wanted


def test_tls_with_a_clients_certificate(tmp_path, tiny_model, capsys):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key, *subject]
    subprocess.run(command, check=True, capture_output=True)
    assert cli.main(["serve", "absent", "--no-triton", f"--ssl-certfile={cert}"]) == 1
    assert "--ssl-keyfile" in capsys.readouterr().err

    flags = [f"--ssl-certfile={cert}", f"--ssl-keyfile={key}", f"--ssl-ca-certs={cert}", "--ssl-cert-reqs=2"]
    with halimede_serve(tiny_model, "--no-triton", *flags, wait=False) as server:
        wait_until(lambda: "Ready: OpenAI API at https://" in server.log(), 300)
        url, context = f"https://127.0.0.1:{server.port}/health", ssl.create_default_context(cafile=cert)
        with pytest.raises(httpx.TransportError):
            httpx.get(url, verify=context, trust_env=False)
        context.load_cert_chain(cert, key)
        assert httpx.get(url, verify=context, trust_env=False).status_code == 200
