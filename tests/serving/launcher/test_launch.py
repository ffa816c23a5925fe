"""`halimede serve`, with real signals and real deaths."""

import json
import re
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest

from halimede import cli
from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from halimede.serving.client import Client
from halimede.serving.launcher.ports import claim
from halimede.serving.launcher.repository import triton_model_name
from tests.servers import alive, fetch, free_ports, halimede_serve, wait_until
from tests.serving.triton.streams import ENDLESS, Failed, Stream, ask, joined

LONG_CONTEXT = ["--max-model-len", "128K", "--allow-long-max-model-len"]
HELLO = [{"role": "user", "content": "hi"}]
CARD_LINE = "--served-model-name llm --max-model-len 4096 --dtype float16 --gpu-memory-utilization 0.95 -tp 1"


def endless_stream(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    stream = client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body={"ignore_eos": True})
    next(stream)
    return stream


def greedy(server):
    return joined(ask(server, {"max_tokens": 8}, INPUT_IDS=[7]))


def listening(process):
    return {tuple(c.laddr) for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def sharded(tiny_model):
    with halimede_serve(tiny_model, "--served-model-name", "tiny", "-tp", 2, *LONG_CONTEXT) as server:
        yield server


@pytest.mark.parametrize(
    ("victim", "blow"),
    [
        ("worker", signal.SIGKILL),
        ("stub", signal.SIGKILL),
        pytest.param("stub", signal.SIGSTOP, marks=pytest.mark.long),
    ],
    ids=["worker killed", "stub killed", "stub suspended"],
)
def test_open_requests_fail_and_service_returns(sharded, victim, blow):
    sharded.wait_ready()
    before, workers = greedy(sharded), sharded.stub().children()
    with Stream(sharded) as direct, endless_stream(sharded) as through_gateway:
        direct.send(ENDLESS, INPUT_IDS=[7]).receive()
        (workers[-1] if victim == "worker" else sharded.stub()).send_signal(blow)
        with pytest.raises(Failed, match=r"(?i)unavailable"):
            direct.responses()
        assert fetch(f"{sharded.url}/health")[0] == 503
        with pytest.raises(openai.APIError):
            list(through_gateway)
    sharded.wait_ready()
    assert greedy(sharded) == before
    assert len(workers) == 2 and not any(psutil.pid_exists(worker.pid) for worker in workers)


def test_a_second_gateway_in_front_of_a_running_triton(sharded):
    sharded.wait_ready()
    body = {"prompt": "hi", "max_tokens": 5, "temperature": 0}
    with halimede_serve(None, "--triton-url", sharded.grpc) as gateway:
        texts = [
            json.loads(fetch(f"{s.url}/v1/completions", body)[1])["choices"][0]["text"] for s in (sharded, gateway)
        ]
        assert texts[0] == texts[1] and not gateway.descendants()
        gateway.process.terminate()
        assert gateway.process.wait(60) == 0


def test_nothing_outlives_a_killed_launcher(sharded):
    sharded.wait_ready()
    started = sharded.descendants()
    sharded.process.kill()
    wait_until(lambda: not any(map(alive, started)))
    assert len(started) == 4


@pytest.mark.parametrize(
    "mode", [[], pytest.param(["--no-triton"], marks=pytest.mark.long)], ids=["triton", "in process"]
)
def test_sigterm_drains_and_then_ends_everything(tiny_model, tmp_path, mode):
    flags = ["--served-model-name", "tiny", "--shutdown-timeout", 2, *LONG_CONTEXT, *mode]
    with halimede_serve(tiny_model, *flags, env={"TMPDIR": str(tmp_path)}) as server, ExitStack() as opened:
        started, stream = server.descendants(), opened.enter_context(endless_stream(server))
        if not mode:  # an idle stream keeps a bare Triton from ever ending
            opened.enter_context(Stream(server)).send({"max_tokens": 1}, INPUT_IDS=[7]).responses()
        signalled = time.monotonic()
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert time.monotonic() - signalled >= 2
        assert server.process.wait(60) == 0
        assert not any(map(alive, started)) and not list(tmp_path.glob("halimede-*"))


@pytest.mark.parametrize(
    "mode", [[], pytest.param(["--no-triton"], marks=pytest.mark.long)], ids=["triton", "in process"]
)
def test_by_default_only_a_second_signal_ends_the_open_requests(tiny_model, tmp_path, mode):
    flags, cold = ["--served-model-name", "tiny", *LONG_CONTEXT, *mode], {"HALIMEDE_CACHE": str(tmp_path)}
    with halimede_serve(tiny_model, *flags, env=cold if mode else {}) as server, endless_stream(server) as stream:
        stages = ["Loading ", "Compiling the kernels", "Loaded ", "Ready"] if mode else ["Starting Triton", "Loading "]
        places = [server.log().index(stage) for stage in stages]
        assert places == sorted(places)
        if not mode:
            with Client(server.grpc) as client:
                assert client.describe()["settings"]["shutdown_timeout"] is None
        server.process.terminate()
        wait_until(lambda: fetch(f"{server.url}/health")[0] == 503)
        assert fetch(f"{server.url}/v1/completions", {"prompt": "hi"})[0] == 503
        until = time.monotonic() + 2
        while time.monotonic() < until:
            next(stream)
        assert fetch(f"{server.url}/live")[0] == 200
        assert re.search(r"vllm:num_requests_running{.*} 1", fetch(f"{server.url}/metrics")[1])
        if not mode:
            with pytest.raises(Failed, match="shutting down"):
                greedy(server)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0


def test_a_card_line_with_an_opened_gateway_and_a_stub_killed_during_the_load(tiny_model):
    # All of 127/8 is this machine, so a second address shows that --host moves the gateway alone.
    flags = [*CARD_LINE.split(), "--enforce-eager", "--trust-remote-code", "--host", "127.0.0.2"]
    with halimede_serve(tiny_model, *flags, wait=False, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}) as server:
        wait_until(lambda: (stub := server.stub()) and "libtorch" in maps(stub) and stub, 120).kill()
        wait_until(lambda: "Ready" in server.log(), 300)
        assert "restarting Triton" in server.log()
        launcher = psutil.Process(server.process.pid)
        assert listening(launcher) == {("127.0.0.2", server.port)}
        ports = {
            (host.removeprefix("::ffff:"), port) for each in server.descendants() for host, port in listening(each)
        }
        assert ports == {("127.0.0.1", port) for port in (server.grpc_port, server.http_port, server.metrics_port)}
        client = openai.OpenAI(base_url=f"http://127.0.0.2:{server.port}/v1", api_key="none")
        reply = client.chat.completions.create(model="llm", messages=HELLO, max_tokens=3)
        assert reply.usage.completion_tokens == 3 and client.models.list().data[0].max_model_len == 4096
        assert len(joined(ask(server, {"max_tokens": 2}, "llm", INPUT_IDS=[7]))) == 2


def maps(process):
    try:
        return Path(f"/proc/{process.pid}/maps").read_text()
    except OSError:
        return ""


def test_a_model_that_cannot_load_ends_the_command(tmp_path):
    with halimede_serve(tmp_path, wait=False) as server:
        assert server.process.wait(120) == 1
        assert server.log().splitlines()[-1] == f"halimede serve: {tmp_path}/config.json: No such file or directory"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("m --no-triton --grpc-port 9", "--grpc-port"),
        ("--triton-url 127.0.0.1:9 --max-model-len 5", "--max-model-len"),
        ("m --api-key=", "api_key"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(capsys, line, named):
    assert cli.main(["serve", *line.split()]) == 1
    assert named in capsys.readouterr().err


def test_a_busy_default_port_gives_way_and_a_given_one_does_not():
    with ExitStack() as held, socket.create_server(("127.0.0.1", 0)) as other_program:
        (free,), busy = free_ports(1), other_program.getsockname()[1]
        assert claim(held, "127.0.0.1", "--grpc-port", None, free).getsockname()[1] == free
        for port in (busy, free):  # the second is claimed, as by another launcher that is still loading
            assert claim(held, "127.0.0.1", "--grpc-port", None, port).getsockname()[1] != port
            with pytest.raises(LoadError, match=f"--grpc-port: cannot listen on 127.0.0.1:{port}"):
                claim(held, "127.0.0.1", "--grpc-port", port)


@pytest.mark.parametrize(
    ("model", "served", "name"),
    [
        ("m", "llm-1.5", "llm-1.5"),
        ("org/Model-1B", None, "Model-1B"),
        ("/a/b c/", None, "b_c"),
        ("m", "../..", "model"),
    ],
)
def test_tritons_name_for_the_model(model, served, name):
    assert triton_model_name(EngineConfig(model=model, served_model_name=served)) == name
