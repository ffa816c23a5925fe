"""A transfer that goes wrong gives the right text or a clear error, and frees its blocks."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from halimede import LLM, InvalidRequest, LoadError, RequestError
from halimede.config.kv_transfer import Peers
from halimede.runner.kv_transfer.mooncake import CacheLink
from tests.adapters import make_adapter
from tests.checkpoints import make_checkpoint
from tests.models.ranks import llm_on_threads
from tests.servers import fetch, halimede_serve, wait_until
from tests.transfer.pairs import PARAMS, decoder, prefill, prefiller, prompt, split, transfer_config, wait_until_free

QUICK = {"transfer_timeout": 0.5}


@pytest.fixture(scope="module")
def reading(tiny_model):
    with prefiller(tiny_model, {"kv_lease_duration": 2}) as llm:
        yield llm


@pytest.fixture(scope="module")
def strict(tiny_model):
    with decoder(tiny_model, "fail", QUICK) as llm:
        yield llm


@pytest.fixture(scope="module")
def lenient(tiny_model):
    with decoder(tiny_model, "recompute", QUICK) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(tiny_model):
    with llm_on_threads(tiny_model) as llm:
        yield llm


def assert_recomputes_or_fails(lenient, strict, alone, text, words, cause, **options):
    failures = lenient.engine.stats().kv_transfer_failures
    found = lenient.generate(text, PARAMS, kv_transfer_params=words, **options)[0]
    assert found.num_cached_tokens == 0 and found.outputs == alone.generate(text, PARAMS)[0].outputs
    assert lenient.engine.stats().kv_transfer_failures == failures + 1
    with pytest.raises(RequestError, match=f"unavailable: the prefiller at 127.0.0.1:.* {cause}"):
        strict.generate(text, PARAMS, kv_transfer_params=words, **options)
    wait_until_free(lenient, strict)


def test_blocks_that_nobody_collects_are_freed(reading, lenient, strict, alone):
    words = prefill(reading, prompt(100, 1))
    assert (reading.engine.stats().kv_leases, reading.engine.stats().blocks_used) == (1, 6)
    wait_until_free(reading)
    assert reading.engine.stats().kv_leases_expired == 1
    assert_recomputes_or_fails(lenient, strict, alone, prompt(100, 1), words, "has dropped the blocks")


def test_leases_that_fill_the_pool_only_delay_the_next_prompt(reading):
    assert all(prefill(reading, prompt(600, seed)) for seed in (2, 3))


def test_the_words_of_one_request_open_no_other_prompt_or_tenant(reading, lenient, strict, alone):
    words = prefill(reading, prompt(100, 4), cache_salt="a")
    for text, salt in ((prompt(100, 5), "a"), (prompt(100, 4), "b"), (prompt(100, 4), None)):
        assert_recomputes_or_fails(lenient, strict, alone, text, words, "knows no request", cache_salt=salt)
    assert split(reading, strict, prompt(100, 4), cache_salt="a").num_cached_tokens == 96
    assert strict.generate(prompt(100, 4), PARAMS, cache_salt="c")[0].num_cached_tokens == 0


def test_blocks_follow_an_adapters_contents_and_not_its_name(tiny_model, tmp_path):
    for seed in (1, 2):
        make_adapter(tmp_path / str(seed), tiny_model, seed)
    ours, theirs = {"same": tmp_path / "1", "other": tmp_path / "1"}, {"same": tmp_path / "2", "other": tmp_path / "1"}
    with prefiller(tiny_model, lora_modules=ours) as first, decoder(tiny_model, lora_modules=theirs) as second:
        words = prefill(first, prompt(100), lora_name="same")
        with pytest.raises(RequestError, match="knows no request"):
            second.generate(prompt(100), PARAMS, kv_transfer_params=words, lora_name="same")
        (found,) = second.generate(prompt(100), PARAMS, kv_transfer_params=words, lora_name="other")
        assert found.num_cached_tokens == 96
        assert found.outputs == first.generate(prompt(100), PARAMS, lora_name="same")[0].outputs


@pytest.mark.parametrize("listens", [False, True])
def test_a_prefiller_that_is_dead_or_silent(lenient, strict, alone, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        words = {"do_remote_prefill": True, "transfer_id": "x", "remote_host": "127.0.0.1"}
        words["remote_port"] = silent.getsockname()[1]
        assert_recomputes_or_fails(lenient, strict, alone, prompt(100, 6 + listens), words, "does not answer")


def test_pages_that_were_read_after_their_lease_ended_are_thrown_away(reading, lenient, alone, monkeypatch):
    def late(link, *order):
        wait_until_free(reading)
        reading.generate([prompt(500, 9), prompt(500, 10)], PARAMS)
        return receive(link, *order)

    receive = CacheLink._receive
    monkeypatch.setattr(CacheLink, "_receive", late)
    found = split(reading, lenient, prompt(100, 8))
    assert found.num_cached_tokens == 0 and found.outputs == alone.generate(prompt(100, 8), PARAMS)[0].outputs


def test_a_waiting_request_holds_up_no_other_and_keeps_its_pages_until_the_ranks_are_done(reading, strict, monkeypatch):
    reached, go_on, receive = threading.Event(), threading.Event(), CacheLink._receive
    monkeypatch.setattr(CacheLink, "_receive", lambda *given: (reached.set(), go_on.wait(30), receive(*given))[2])
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(split, reading, strict, prompt(100, 11), timeout=1)
        assert reached.wait(30) and strict.generate(prompt(30, 12), PARAMS)
        with pytest.raises(RequestError, match="deadline_exceeded"):
            waiting.result()
    assert strict.engine.stats().blocks_used == 6
    go_on.set()
    wait_until_free(strict, reading)


def test_a_write_that_comes_after_the_timeout_harms_no_request(tiny_model, alone, monkeypatch):
    flags = "--no-triton", "--kv-cache-dtype=float32", "--kv-transfer-config", transfer_config("kv_producer")
    with halimede_serve(tiny_model, *flags) as server, decoder(tiny_model, "recompute", QUICK, num_blocks=8) as llm:

        def through_both(seed):
            body = {"prompt": prompt(100, seed)["prompt_token_ids"], "max_tokens": 1}
            reply = fetch(f"{server.url}/v1/completions", body | {"kv_transfer_params": {"do_remote_decode": True}})
            words = json.loads(reply[1])["kv_transfer_params"]
            return llm.generate(prompt(100, seed), PARAMS, kv_transfer_params=words)[0]

        assert through_both(13).num_cached_tokens == 96
        receive = CacheLink._receive
        with monkeypatch.context() as patch:
            stopping = lambda *given: (server.process.send_signal(signal.SIGSTOP), time.sleep(0.1), receive(*given))[2]  # noqa: E731
            patch.setattr(CacheLink, "_receive", stopping)
            assert through_both(14).num_cached_tokens == 0
        wanted = alone.generate(prompt(100, 15), PARAMS)[0].outputs
        assert llm.generate(prompt(100, 15), PARAMS)[0].outputs == wanted  # in the very blocks that were set aside
        server.process.send_signal(signal.SIGCONT)
        assert through_both(3) and llm.generate(prompt(100, 15), PARAMS)[0].outputs == wanted
        assert "halimede_kv_leases " in fetch(f"{server.url}/metrics")[1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"block_size": 32}, "block_size is 16 there and 32 here"),
        ({"kv_cache_dtype": "float16"}, "kv_cache_dtype is float32 there and float16 here"),
        ({"quantization": "int8"}, "quantization is as stored there and int8 here"),
        ({"kernels": "reference"}, "the cache's layout is that of the CPU kernels there"),
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, "rms_norm_eps in config.json"),
        ({}, "the content of model.safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_is_an_error_that_names_it(reading, tiny_model, tmp_path, settings, cause):
    model = tiny_model if settings else make_checkpoint(tmp_path, dtype="bfloat16", seed=5)
    with decoder(model, "recompute", **settings) as llm, pytest.raises(RequestError, match=f"not match.*{cause}"):
        split(reading, llm, prompt(100, 16))


PULL = {"do_remote_prefill": True, "transfer_id": "x"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (PULL | {"remote_host": "192.0.2.1", "remote_port": 80}, "not in the server's allowed_peers"),
        (PULL | {"remote_bootstrap_addr": "http://127.0.0.1:1@peer.invalid:80"}, "not in the server's allowed_peers"),
        (PULL | {"remote_bootstrap_addr": "http://[::1"}, "needs remote_bootstrap_addr"),
        (PULL | {"remote_host": "127.0.0.1"}, "needs remote_bootstrap_addr"),
        (PULL | {"remote_host": "127.0.0.1", "remote_port": 0}, "remote_port"),
        ({"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 1}, "transfer_id: is required"),
        (PULL | {"do_remote_decode": True}, "cannot both be true"),
        ({"do_remote_decode": True}, "this server is a kv_consumer"),
    ],
    ids=range(8),
)
def test_bad_words_are_refused(strict, words, cause):
    with pytest.raises(InvalidRequest, match=cause):
        strict.generate(prompt(40), PARAMS, kv_transfer_params=words)


def test_a_server_in_another_role_refuses_and_one_with_no_connector_too(reading, alone):
    with pytest.raises(InvalidRequest, match="this server is a kv_producer"):
        reading.generate(prompt(40), PARAMS, kv_transfer_params=PULL)
    with pytest.raises(InvalidRequest, match="--kv-transfer-config"):
        prefill(alone, prompt(40))
    assert alone.generate(prompt(40), PARAMS, kv_transfer_params={"do_remote_decode": False})


def test_the_allow_list():
    peers = Peers.read(["10.1.0.0/16", "10.2.0.7:8998", "Prefill.svc", "[fd00::1]:9"])
    allowed = [("10.1.9.9", 1), ("10.2.0.7", 8998), ("prefill.SVC", 5), ("fd00::1", 9)]
    refused = [("10.2.0.7", 80), ("127.0.0.1", 1), ("a.prefill.svc", 5), ("167837961", 1), ("fd00::1", 10), ("", 1)]
    assert all(peers.allow(*each) for each in allowed) and not any(peers.allow(*each) for each in refused)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kv_connector": "LMCacheConnectorV1"}, "kv_connector: .*MooncakeConnector"),
        ({"kv_role": None}, "kv_role"),
        ({"kv_ip": "0.0.0.0"}, "kv_ip: must be"),
        ({"kv_connector_extra_config": {"allowed_peer": []}}, "did you mean allowed_peers"),
        ({"kv_connector_extra_config": {"allowed_peers": ["http://a"]}}, "allowed_peers: 'http://a' is not"),
    ],
    ids=range(5),
)
def test_bad_settings_stop_the_start(tiny_model, changes, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(tiny_model, kv_transfer_config=json.loads(transfer_config("kv_both")) | changes)


def test_closing_leaves_no_listener(tiny_model):
    def listening():
        return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before = listening()
    prefiller(tiny_model).close()
    wait_until(lambda: listening() == before, 10)
