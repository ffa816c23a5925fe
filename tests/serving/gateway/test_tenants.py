"""Named keys, their limits, and what one tenant can see of another."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from halimede.protocol.errors import LoadError
from halimede.serving.gateway import tenants
from halimede.serving.gateway.asgi import WhileConnected
from halimede.serving.gateway.quotas import Quotas, RateLimited
from halimede.serving.gateway.tenants import Tenant, Tenants, digest_of
from tests.servers import wait_until
from tests.serving.gateway.test_faults import scripted_gateway

FILE = f"""# who may call
- name: équipe
  keys: [sk-one, 007]
  weight: 2
- name: counted
  keys: sk-counted
  requests_per_minute: 2
- name: wordy
  keys: sk-wordy
  tokens-per-minute: 12
- name: single
  keys: sk-single
  max_concurrency: 1
- name: elsewhere
  keys: sk-elsewhere
  models: [other]
- name: ops
  keys: ["sha256:{hashlib.sha256(b"sk-ops").hexdigest()}"]
  admin: true
"""
ASK = {"model": "m", "prompt": "hi"}


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setattr(tenants, "CHECK_SECONDS", 0)
    (file := tmp_path / "tenants.yaml").write_text(FILE)
    front = {"tenants_file": file}
    with (
        scripted_gateway(tmp_path, ["sk-plain"], front, served_model_name="m") as gateway,
        httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as client,
    ):
        gateway.file, gateway.model.script = file, [5] * 20
        gateway.call = lambda key, path="/v1/completions", body=ASK: client.request(
            "POST" if body else "GET", path, json=body, headers={"Authorization": f"Bearer {key}"}
        )
        yield gateway


def test_past_its_requests_a_tenant_gets_429_with_openais_headers(gateway):
    first, second, third = (gateway.call("sk-counted") for _ in range(3))
    assert [each.status_code for each in (first, second, third)] == [200, 200, 429]
    assert [each.headers["x-ratelimit-remaining-requests"] for each in (first, second, third)] == ["1", "0", "0"]
    assert third.headers["x-ratelimit-limit-requests"] == "2" and 20 < int(third.headers["retry-after"]) <= 30
    assert third.json()["error"]["code"] == "rate_limit_exceeded" and "2 requests a minute" in third.text
    assert gateway.call("sk-one").status_code == 200


@pytest.fixture
def lingering(monkeypatch):
    """Handlers return well after their client has the whole answer, as they can on a busy machine."""
    respond = WhileConnected.__call__

    async def linger(*arguments):
        await respond(*arguments)
        await asyncio.sleep(0.3)

    monkeypatch.setattr(WhileConnected, "__call__", linger)


@pytest.mark.parametrize("stream", [False, True])
def test_one_request_after_another_is_within_a_concurrency_of_one(gateway, lingering, stream):
    assert [gateway.call("sk-single", body=ASK | {"stream": stream}).status_code for _ in range(3)] == [200] * 3


def test_outputs_count_against_the_tokens_and_a_refused_request_does_not(gateway, lingering):
    overlong = gateway.call("sk-wordy", body=ASK | {"prompt": "word " * 5000})
    assert overlong.status_code == 400 and overlong.headers["x-ratelimit-remaining-tokens"] == "12"
    assert gateway.call("sk-wordy").status_code == 200
    refused = gateway.call("sk-wordy")
    assert refused.status_code == 429 and refused.headers["x-ratelimit-remaining-tokens"] == "0"


def test_concurrency_is_given_back(gateway):
    gateway.model.pause_at = 1
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(gateway.call, "sk-single")
        assert gateway.model.paused.wait(60)
        assert gateway.call("sk-single").status_code == 429
        gateway.model.resume.set()
        assert first.result().status_code == 200
    assert gateway.call("sk-single").status_code == 200


def test_limits_refill_evenly():
    now, tenant = [0.0], Tenant(name="a", keys="k", requests_per_minute=60)
    quotas = Quotas(lambda: now[0])
    for seconds, allowed in ((1000, 60), (10, 10), (0.5, 0), (0.5, 1)):
        now[0] += seconds
        for _ in range(allowed):
            quotas.admit(tenant)
        with pytest.raises(RateLimited):
            quotas.admit(tenant)


def test_a_model_that_is_not_a_tenants_does_not_exist_for_it(gateway):
    assert gateway.call("sk-elsewhere", "/v1/models", None).json()["data"] == []
    for body in (ASK | {"model": "other"}, {"prompt": "hi"}):
        refused = gateway.call("sk-elsewhere", body=body)
        assert refused.status_code in (400, 404) and "'m'" not in refused.text
    for path, body in (("/v1/completions", ASK), ("/tokenize", ASK), ("/v1/models/m", None)):
        assert gateway.call("sk-elsewhere", path, body).status_code == 404


def test_logs_and_metrics_carry_the_name_and_only_operators_read_the_metrics(gateway, logs):
    seen, submit = [], gateway.engine.submit
    gateway.engine.submit = lambda request, outbox: seen.append(request.tenant) or submit(request, outbox)
    assert gateway.call("007").status_code == 200 and gateway.call("7").status_code == 401
    assert seen == [("équipe", 2)]
    assert gateway.call("sk-one", "/metrics", None).status_code == 403
    assert gateway.call("sk-one", "/v1/unload_lora_adapter", {"lora_name": "a"}).status_code == 403
    for key in ("sk-ops", "sk-plain"):
        text = gateway.call(key, "/metrics", None).text
        assert 'halimede_tenant_tokens_total{kind="output",tenant="équipe"} 21.0' in text and "sk-" not in text
    wait_until(lambda: any('tenant="\\u00e9quipe"' in line for line in logs))
    assert not any("sk-" in line for line in logs)


def test_the_file_is_read_again_and_a_broken_one_changes_nothing(gateway, logs):
    gateway.file.write_text("- name: new\n  keys: sk-new\n")
    assert [gateway.call(key).status_code for key in ("sk-new", "sk-one", "sk-plain")] == [200, 401, 200]
    for text in ("", "- name: new\n  keys: [sk-newer"):
        gateway.file.write_text(text)
        assert gateway.call("sk-new").status_code == 200
    assert sum("stay as they were" in line for line in logs) == 2 and not any("sk-" in line for line in logs)
    gateway.file.write_text("[]")
    assert gateway.call("sk-new").status_code == 401


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sk-secret", "must be a list"),
        ("- sk-secret", "must have a name"),
        ("- sk-secret: a", "unknown setting"),
        ("- {name: a, keys: *sk-secret}", "not valid YAML"),
        ("- {name: a, keys: sk-secret, wieght: 2}", "did you mean weight"),
        ("- {name: a, keys: sk-secret, weight: sk-secret}", "weight: "),
        ("- {name: a, keys: sk-secret, weight: 1, weight: 2}", "given twice"),
        ("- {name: a, keys: sk-secret, requests_per_minute: 0}", "greater than 0"),
        ("- {name: a, keys: }", "keys: "),
        ("- {name: a, keys: “sk-secret”}", "must be ASCII"),
        ("- {name: a, keys: 'sha256:sk-secret'}", "64 hexadecimal"),
        ("- {name: a, keys: sk-secret}\n- {name: b, keys: sk-secret}", "line 2: keys: one of them"),
        ("- {name: a, keys: sk-secret}\n- {name: a, keys: b}", "has this name"),
    ],
)
def test_a_wrong_file_names_the_cause_and_no_key(tmp_path, text, cause):
    (file := tmp_path / "tenants.yaml").write_text(text)
    with pytest.raises(LoadError, match=cause) as caught:
        Tenants(file=file)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (file := tmp_path / "tenants.yaml").write_text(FILE, encoding, newline="\r\n")
    assert Tenants(file=file).find(digest_of(b"sk-one")).name == "équipe"
