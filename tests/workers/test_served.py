"""Sharded models behind the real Triton server."""

import contextlib
import ctypes
import json
import secrets
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from halimede.protocol.params import SamplingParams
from halimede.protocol.schema import GenerateRequest
from halimede.serving.client import Client
from tests.servers import (
    START_SECONDS,
    Server,
    alive,
    fetch,
    halimede_serve,
    wait_until,
)
from tests.workers.ranks import long, ranks_of

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "A farmer has 17 sheep and buys 5 more each week. " * 4 + "After three weeks he has",
    "Once",
]


def generate(client, prompts, salt):
    """(tokens, logprobs of prompt and output) of each prompt."""
    sampling = SamplingParams(temperature=0, max_tokens=16, logprobs=0, prompt_logprobs=0)
    choices = client.ask(GenerateRequest(prompts=prompts, sampling=sampling, cache_salt=salt))["choices"]
    return [(c["token_ids"], [t["logprob"] for t in c["prompt_logprobs"][1:] + c["logprobs"]]) for c in choices]


def served_results(model, *flags):
    """The results of the prompts in one batch, which must equal those of each alone."""
    with halimede_serve(model, "--kv-cache-dtype", "float32", *flags) as server, Client(server.grpc) as client:
        together = generate(client, PROMPTS, "together")
        assert together == [generate(client, [prompt], "alone")[0] for prompt in PROMPTS]
        return together


@pytest.fixture(scope="module")
def unsharded(smollm2):
    return served_results(smollm2)


@pytest.mark.parametrize(("tp", "pp"), [(2, 2), (1, 2), (2, 1), (3, 1)])
@pytest.mark.long
def test_smollm2_gives_the_same_results_in_every_layout(smollm2, unsharded, tp, pp):
    sharded = served_results(smollm2, "-tp", tp, "-pp", pp)
    assert [tokens for tokens, _ in sharded] == [tokens for tokens, _ in unsharded]
    pairs = [
        pair for ours, theirs in zip(sharded, unsharded, strict=True) for pair in zip(ours[1], theirs[1], strict=True)
    ]
    worst = max(abs(ours - theirs) for ours, theirs in pairs)
    print(f"TP={tp} PP={pp}: logprobs differ by at most {worst:.1e}")
    assert worst <= (1e-3 if tp > 1 else 0)


@contextlib.contextmanager
def two_machines():
    """The names of two network namespaces, 192.0.2.1 and 192.0.2.2, with nothing but a cable between them."""
    names = [f"halimede-test-{secrets.token_hex(4)}" for _ in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("network namespaces need iproute2 and root")
            undo.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip(names[0], f"link add cable type veth peer name cable netns {names[1]}")
        for host, name in enumerate(names, 1):
            for command in (f"address add 192.0.2.{host}/24 dev cable", "link set cable up", "link set lo up"):
                ip(name, command)
        yield names


def ip(namespace, command):
    subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


def enter(namespace):
    """Move the calling thread into a namespace."""
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


@long
def test_a_pipeline_across_two_machines_survives_a_cut_link(smollm2):
    model, url = find_model(EngineConfig(model=smollm2)), "http://127.0.0.1:8000"

    def node(namespace, rank):
        command = ["ip", "netns", "exec", namespace, sys.executable, "-m", "halimede.cli", "serve", model, "-pp", 2]
        command += ["--node-rank", rank, "--master-addr", "192.0.2.1", "--threads", 1]
        command += ["--rank-timeout", 5]
        return Server(command, (8000, 8001, 8003, 8002), f"{url}/health", wait=False)

    def complete(tokens):
        body = {"model": "any", "prompt": PROMPTS[0], "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return fetch(f"{url}/v1/completions", body, START_SECONDS)

    with (
        two_machines() as (first, second),
        node(first, 0) as head,
        node(second, 1) as worker,
        ThreadPoolExecutor(2, initializer=enter, initargs=(first,)) as inside,
    ):
        inside.submit(head.wait_ready).result()
        text = json.loads(inside.submit(complete, 8).result()[1])["choices"][0]["text"]
        assert "Paris" in text
        (far_rank,) = ranks_of(worker.process.pid).values()

        open_request = inside.submit(complete, 8000)
        wait_until(lambda: inside.submit(head.metric, "halimede_requests_running").result())
        ip(second, "link set cable down")
        cut = time.monotonic()
        status, body = open_request.result(30)
        print(f"the open request failed {time.monotonic() - cut:.1f} s after the cut: {body}")
        assert status == 503 and "rank 1 on node 1" in body
        wait_until(lambda: not inside.submit(head.ready).result())
        wait_until(lambda: not alive(far_rank))

        ip(second, "link set cable up")
        mended = time.monotonic()
        inside.submit(head.wait_ready).result()
        assert json.loads(inside.submit(complete, 8).result()[1])["choices"][0]["text"] == text
        print(f"service returned {time.monotonic() - mended:.1f} s after the repair")

        (far_rank,) = ranks_of(worker.process.pid).values()
        worker.process.terminate()
        assert worker.process.wait(30) == 0 and not alive(far_rank)
