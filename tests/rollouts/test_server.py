"""The routes for rollouts, and upgrades, on real servers."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest
from safetensors.torch import load_file

from halimede import LLM, InvalidRequest, LoadError, SamplingParams, WeightSender
from halimede.cli import parse
from halimede.cli.revision import LaunchLine
from halimede.protocol import schema
from halimede.serving.client import Client
from tests.checkpoints import edit_json, trained
from tests.rollouts.test_updates import trainer
from tests.servers import fetch, halimede_serve, wait_until
from tests.serving.triton.streams import Failed, Stream

PROMPT, SETTINGS = list(range(3, 70)), {"temperature": 0, "max_tokens": 60, "ignore_eos": True}
BODY = {"prompt": PROMPT, "return_token_ids": True, "return_weight_versions": True, **SETTINGS}


@pytest.fixture(scope="module")
def new(tiny_model, tmp_path_factory):
    return trained(tiny_model, tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="module")
def wanted(tiny_model, new):
    def tokens(model):
        with LLM(model) as llm:
            return llm.generate(PROMPT, SamplingParams(**SETTINGS))[0].outputs[0].token_ids

    return {"old": tokens(tiny_model), "new": tokens(new)}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["--api-key", "user", "--admin-key", "boss", "--weight-transfer-config", '{"backend": "gloo"}']
    flags += ["--enable-sleep-mode", "--return-tokens-as-token-ids", "-dp", "2"]
    with halimede_serve(tiny_model, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        yield server


@pytest.fixture
def admin(server):
    with httpx.Client(base_url=server.url, headers={"authorization": "Bearer boss"}, timeout=120) as client:
        yield client


def complete(client, **more):
    (choice,) = client.post("/v1/completions", json=BODY | more).raise_for_status().json()["choices"]
    return choice["token_ids"], choice["weight_versions"][0]["version"]


def test_the_routes_are_off_by_default(tiny_server):
    assert fetch(f"{tiny_server.url}/sleep", {})[0] == fetch(f"{tiny_server.url}/is_paused")[0] == 404
    with Client(tiny_server.grpc) as client:
        with pytest.raises(InvalidRequest, match="enable-rollout-api"):
            client.ask(schema.ControlRequest(action="pause"))
        with pytest.raises(InvalidRequest, match="halimede upgrade"):
            client.ask(schema.UpgradeRequest(settings={"model": "other"}))


def test_they_need_the_administrators_key(server, admin):
    assert admin.post("/pause", headers={"authorization": "Bearer user"}).status_code == 403
    assert fetch(f"{server.url}/pause", {})[0] == 401
    with Client(server.grpc) as client:
        for key in (None, "user"):
            with pytest.raises(InvalidRequest, match="administrator"):
                client.ask(schema.ControlRequest(action="pause", key=key))
        assert client.ask(schema.ControlRequest(action="is_paused", key="boss"))["result"] is False
        assert "boss" not in json.dumps(client.describe())


def test_an_abort_ends_a_waiting_request_of_the_token_form_and_adds_no_latency(server, admin):
    def seconds():
        return re.findall(r"vllm:e2e_request_latency_seconds_sum.* (\S+)", admin.get("/metrics").text)

    before = seconds()
    admin.post("/pause?mode=keep").raise_for_status()
    with Client(server.grpc) as client, Stream(server, client.model) as stream:
        stream.send(INPUT_IDS=PROMPT)
        wait_until(lambda: re.search(r"vllm:num_requests_waiting.* 1", admin.get("/metrics").text))
        admin.post("/abort_requests").raise_for_status()
        admin.post("/resume").raise_for_status()
        with pytest.raises(Failed, match="abort"):
            stream.receive(20)
    assert before and all(float(each) >= 0 for each in seconds())


def test_sleep_pause_and_a_folder(admin, tiny_model, new, wanted):
    assert admin.post("/pause?mode=wait").json() == {"status": "paused"}
    assert admin.post("/v1/completions", json=BODY).status_code == 503
    assert admin.get("/is_paused").json() == {"is_paused": True}
    admin.post("/resume").raise_for_status()
    admin.post("/sleep?level=2").raise_for_status()
    assert (admin.get("/is_sleeping").json(), admin.get("/health").status_code) == ({"is_sleeping": True}, 200)
    with ThreadPoolExecutor(1) as thread:
        queued = thread.submit(complete, admin)
        admin.post("/wake_up?tags=weights").raise_for_status()
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(new), "weight_version": 7}}
        admin.post("/collective_rpc", json=reload).raise_for_status()
        admin.post("/wake_up?tags=kv_cache").raise_for_status()
        assert queued.result() == (wanted["new"], "7")
    admin.post("/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
    admin.post("/update_weight_version", json={"new_version": "first"}).raise_for_status()
    assert admin.post("/reset_prefix_cache?reset_running_requests=true").json() == {"success": True}
    assert complete(admin) == (wanted["old"], "first")


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/sleep?level=3", None, "level"),
        ("/sleep?levle=1", None, "levle"),
        ("/resume?self=1", None, "self"),
        ("/collective_rpc", {"method": "eval"}, "method"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/absent"}}, "not a folder"),
        ("/finish_weight_update", None, "no update is open"),
        ("/update_weights", {"update_info": {"names": ["a"], "dtype_names": ["object"], "shapes": [[1]]}}, "dtype"),
        ("/init_weight_transfer_engine", {"init_info": {"master_address": "127.0.0.1"}}, "master_port"),
    ],
)
def test_a_bad_call_is_named(admin, path, body, named):
    reply = admin.post(path, json=body)
    assert (reply.status_code, named in reply.text) == (400, True)


def test_a_trainer_broadcasts_to_every_rank(server, admin, tiny_model, new, wanted):
    assert admin.get("/get_world_size?include_dp=false").json() == {"world_size": 1}
    tensors = load_file(new / "model.safetensors")
    with closing(WeightSender(server.url, "boss")) as sender:
        assert sender.send(trainer(new).float().state_dict(), "a") == "a"
        with pytest.raises(LoadError, match="no tensor 'wrong'"):
            sender.send(load_file(tiny_model / "model.safetensors") | {"wrong": tensors["model.norm.weight"]})
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(complete, [admin] * 8)) == [(wanted["new"], "a")] * 8
        sender.send(trainer(tiny_model).named_parameters(), "b")
    assert complete(admin) == (wanted["old"], "b")


def test_senders_take_turns(server, admin, tiny_model, new, wanted):
    with closing(WeightSender(server.url, "boss")) as first, closing(WeightSender(server.url, "boss")) as second:
        assert first.send(load_file(new / "model.safetensors"), "a") == "a"
        assert complete(admin) == (wanted["new"], "a")
        assert second.send(load_file(tiny_model / "model.safetensors"), "b") == "b"
    assert complete(admin) == (wanted["old"], "b")


@pytest.mark.long
def test_a_sender_joins_a_server_that_was_replaced(tiny_model, new):
    flags = "--enable-rollout-api", "--admin-key", "boss", "--weight-transfer-config", '{"backend": "gloo"}'
    tensors = load_file(new / "model.safetensors")
    with halimede_serve(tiny_model, *flags) as server, closing(WeightSender(server.url, "boss")) as sender:
        assert sender.send(tensors, "a") == "a"
        assert upgrade(server, "--max-num-seqs", 7).returncode == 0
        assert sender.send(tensors, "b") == "b"


def test_beams_and_token_ids_over_http(admin):
    body = {"prompt": [PROMPT, PROMPT[:5]], "use_beam_search": True, "n": 3, "max_tokens": 5, "logprobs": 0}
    choices = admin.post("/v1/completions", json=body).json()["choices"]
    sums = [sum(choice["logprobs"]["token_logprobs"]) for choice in choices]
    assert (sums[:3], len(set(sums))) == (sorted(sums[:3], reverse=True), 6)
    assert all(token.startswith("token_id:") for token in choices[0]["logprobs"]["tokens"])


def upgrade(server, *words):
    command = [sys.executable, "-m", "halimede.cli", "upgrade", "--port", str(server.port), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flags", "times"),
    [((), 1), pytest.param((), 10, marks=pytest.mark.long), pytest.param(("--no-triton",), 2, marks=pytest.mark.long)],
)
def test_upgrades_under_load_lose_no_request(tiny_model, new, wanted, tmp_path, flags, times):
    broken, huge = (shutil.copytree(new, tmp_path / name) for name in ("broken", "huge"))
    (broken / "model.safetensors").write_bytes(b"not weights")
    edit_json(huge / "config.json", intermediate_size=1 << 31)
    stop, seen = threading.Event(), []

    def over_http():
        with httpx.Client(base_url=server.url, timeout=120) as client:
            while not stop.wait(0.05):
                seen.append(complete(client, model=str(tiny_model))[0])

    def over_grpc():
        request = schema.GenerateRequest(prompts=[PROMPT], sampling=SamplingParams(**SETTINGS), stream=True)
        with Client(server.grpc) as client:
            while not stop.wait(0.05):
                seen.append([token for part in client.call(request) for token in part["choices"][0]["token_ids"]])

    with halimede_serve(tiny_model, *flags) as server, ThreadPoolExecutor(3) as threads:
        load = [threads.submit(each) for each in (over_http, over_http, over_http if flags else over_grpc)]
        try:
            for words, cause in (([broken], "not safetensors"), ([huge], "do not fit"), (["--api-key=k"], "restart")):
                refused = upgrade(server, *words)
                assert (refused.returncode, cause in refused.stderr) == (1, True), refused.stderr
            for number, (model, name) in zip(range(times), itertools.cycle([(new, "new"), (tiny_model, "old")])):
                done = upgrade(server, model, "--max-num-seqs", 5 + number)
                assert done.returncode == 0, done.stderr
                with httpx.Client(base_url=server.url) as client:
                    assert complete(client)[0] == wanted[name]
            wait_until(lambda: server.log().count("is unloaded") == times)
        finally:
            stop.set()
        for each in load:
            each.result()
        assert {tuple(tokens) for tokens in seen} <= {tuple(tokens) for tokens in wanted.values()}
        assert len(seen) > 10 * times
        if not flags:
            assert psutil.Process(server.stub().pid).num_threads() < 60
            server.stub().kill()
            wait_until(lambda: "serving again" in server.log(), 120)
            with Client(server.grpc) as client:
                assert client.describe()["settings"]["max_num_seqs"] == 4 + times


def test_later_flags_win_and_files_are_read_again(tmp_path):
    (file := tmp_path / "serve.yaml").write_text("max-num-seqs: 3\nport: 9000\n")
    line = LaunchLine(parse(["serve", "first", "--config", str(file), "--seed", "1", "--enforce-eager"]))
    file.write_text("max-num-seqs: 4\nport: 9000\n")
    config, commit = line.revise(["second", "--no-enforce-eager"], False)
    assert (config.model, config.max_num_seqs, config.seed, config.enforce_eager) == ("second", 4, 1, False)
    assert line.revise([], False)[0].model == "first"
    commit()
    assert line.revise([], False)[0] == config
    assert line.revise(["third"], True)[0].model_dump(exclude_unset=True) == {"model": "third"}
    for words, cause in ((["--max-num-sqs", "1"], "did you mean"), (["--tenants", "x"], "restart"), (["-h"], "help")):
        with pytest.raises(LoadError, match=cause):
            line.revise(words, False)
