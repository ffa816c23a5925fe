"""The real vllm-router in front of a prefiller and a decoder."""

import json
import random
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import openai
import pytest

from halimede import LLM, SamplingParams, cli
from halimede.measure.prompts import random_text
from halimede.serving.launcher.router import split_workers
from tests.servers import Server, alive, fetch, free_ports, halimede_serve, vllm_router, wait_until
from tests.serving.gateway.test_operations import total
from tests.transfer.pairs import transfer_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

SMALL = "--served-model-name=m", "--threads=1", "--kv-cache-memory-bytes=200M"
SAMPLINGS = {"temperature": 0}, {"temperature": 0.9, "seed": 7}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120)


def metric(url, name):
    return total(fetch(f"{url}/metrics")[1], name)


def test_one_command_serves_every_api_and_ends_cleanly(tiny_model):
    ports, messages = free_ports(4), [{"role": "user", "content": random_text(40, random.Random(0))}]
    command = [sys.executable, "-m", "halimede.cli", "split", tiny_model, "--port", ports[0], *SMALL]
    command += ["--decode-args=--speculative-tokens 3", "--kv-transfer-config.kv_load_failure_policy=fail"]
    with LLM(tiny_model, num_blocks=64) as llm, Server(command, ports, f"http://127.0.0.1:{ports[0]}/health") as server:
        wanted = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8))[0].outputs[0].text
        client, options = client_of(server.url), {"model": "m", "temperature": 0}

        def salted():
            return options | {"extra_body": {"cache_salt": uuid.uuid4().hex}}

        chunks = client.chat.completions.create(messages=messages, max_tokens=8, stream=True, **salted())
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
        whole = client.chat.completions.create(messages=messages, max_completion_tokens=8, n=2, **salted())
        assert [choice.message.content for choice in whole.choices] == [wanted] * 2
        assert client.responses.create(input=messages, max_output_tokens=8, **salted()).output_text == wanted

        line = wait_until(lambda: [line for line in server.log().splitlines() if "; prefiller at" in line])[0]
        first, second = (part.split()[-1] for part in line.split(";")[1].split(","))
        wait_until(lambda: metric(second, "halimede_kv_transfers_total") == 3, 5)
        assert (
            metric(second, "halimede_kv_transfer_bytes_total")
            > 0
            < metric(second, "halimede_kv_transfer_seconds_total")
        )
        wait_until(lambda: metric(first, "halimede_kv_leases") == 0, 5)
        assert "no authentication" in server.log()
        started = server.descendants()
        server.process.terminate()
        assert server.process.wait(60) == 0 and not any(map(alive, started))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--api-key=k", "--api-key: the router"), ("--grpc-port=9", "--prefill-args"), ("--decode-args=a '", "quotation")],
)
def test_the_command_refuses_what_it_could_not_honour(tiny_model, capsys, flag, cause):
    assert cli.main(["split", str(tiny_model), flag]) == 1 and cause in capsys.readouterr().err


def start(model, role, *flags, **extra):
    return halimede_serve(model, *SMALL, "--kv-transfer-config", transfer_config(role, **extra), *flags)


@pytest.mark.long
def test_each_flow_gives_one_servers_bits_on_real_weights(smollm2_folder):
    (port,), rng = free_ports(1), random.Random(0)

    def through_the_proxy(body):
        """As InfiniLM's mooncake_proxy_server.py does: both requests at once."""
        name, address = {"transfer_id": f"xfer-{uuid.uuid4()}"}, f"http://127.0.0.1:{port}"
        about = {"remote_bootstrap_addr": address, "remote_engine_id": engine_id, "do_remote_prefill": True}
        reading = body | {"max_tokens": 1, "kv_transfer_params": name | {"do_remote_decode": True}}
        threading.Thread(target=fetch, args=(f"{first.url}/v1/completions", reading)).start()
        return fetch(f"{second.url}/v1/completions", body | {"kv_transfer_params": name | about})

    with (
        start(smollm2_folder, "kv_producer", bootstrap_port=port) as first,
        start(smollm2_folder, "kv_consumer", policy="fail") as second,
        halimede_serve(smollm2_folder, *SMALL) as alone,
        vllm_router(*split_workers(first.url, second.url)) as usual,
        vllm_router(*split_workers(first.url, second.url), str(port), "--kv-connector=mooncake") as mooncake,
    ):
        engine_id = json.loads(fetch(f"http://127.0.0.1:{port}/query")[1])["0"]["engine_id"]
        flows = [lambda body, url=router.url: fetch(f"{url}/v1/completions", body) for router in (usual, mooncake)]
        for flow in [*flows, through_the_proxy]:
            for sampling in SAMPLINGS:
                body = {"model": "m", "prompt": random_text(500, rng), "max_tokens": 24, "logprobs": 2, **sampling}
                # The router rewrites JSON, and may move a float64's last digit. Logprobs are float32.
                before = metric(second.url, "vllm:prefix_cache_hits_total")
                found, wanted = (
                    json.loads(text, parse_float=np.float32)
                    for _, text in (flow(body), fetch(f"{alone.url}/v1/completions", body))
                )
                assert found["choices"][0]["text"] == wanted["choices"][0]["text"]
                assert found["choices"][0]["logprobs"] == wanted["choices"][0]["logprobs"]
                computed = 500 - (metric(second.url, "vllm:prefix_cache_hits_total") - before)
                assert wanted["usage"]["prompt_tokens"] == 500 and computed == 4
        wait_until(lambda: metric(second.url, "halimede_kv_transfers_total") == 3 * len(SAMPLINGS), 5)
        token_bytes = 30 * 2 * 3 * 64 * 2  # layers, K and V, heads, their size, float16
        assert metric(second.url, "halimede_kv_transfer_bytes_total") == 3 * len(SAMPLINGS) * 496 * token_bytes


@pytest.mark.long
def test_kills_at_random_points_give_no_wrong_token_and_no_hang(smollm2_folder):
    rng, count = random.Random(1), 500
    prompts = [random_text(rng.randrange(20, 70), rng) for _ in range(40)]
    with LLM(smollm2_folder, num_blocks=256) as llm:
        wanted = [each.outputs[0].text for each in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=5))]
    ports, outcomes, up = (
        dict(zip(("kv_producer", "kv_consumer"), free_ports(2), strict=True)),
        Counter(),
        threading.Event(),
    )

    def launch(role):
        config = transfer_config(role, kv_lease_duration=5, transfer_timeout=2)
        command = [
            sys.executable,
            "-m",
            "halimede.cli",
            "serve",
            smollm2_folder,
            *SMALL,
            "--kv-transfer-config",
            config,
        ]
        command += ["--port", ports[role], "--grpc-port=0", "--http-port=0", "--metrics-port=0"]
        return stack.enter_context(Server(command, [ports[role]] * 4, f"http://127.0.0.1:{ports[role]}/health"))

    def ask(index):
        up.wait()
        text, options = "", {"temperature": 0, "max_tokens": 5, "extra_body": {"cache_salt": str(index)}}
        try:
            for chunk in client.completions.create(model="m", prompt=prompts[index % 40], stream=True, **options):
                text += chunk.choices[0].text
                if chunk.choices[0].finish_reason:
                    return outcomes.update(["right" if text == wanted[index % 40] else "wrong"])
        except (openai.APITimeoutError, httpx.TimeoutException):
            return outcomes.update(["hung"])
        except (openai.APIError, httpx.HTTPError):
            pass
        outcomes.update(["failed" if wanted[index % 40].startswith(text) else "wrong"])

    with ExitStack() as stack:
        servers = {role: launch(role) for role in ports}
        workers = split_workers(*(server.url for server in servers.values()))
        flags = "--disable-circuit-breaker", "--health-check-interval-secs=1", "--health-success-threshold=1"
        client = client_of(stack.enter_context(vllm_router(*workers, *flags)).url)
        asked = stack.enter_context(ThreadPoolExecutor(6)).map(ask, range(count))
        stack.callback(up.set)
        for number, after in enumerate(sorted(rng.sample(range(10, count - 30), 8))):
            up.set()
            wait_until(lambda after=after: outcomes.total() >= after, 300)
            time.sleep(rng.random() / 2)
            up.clear()
            role = list(ports)[number % 2]
            for process in [servers[role].process, *servers[role].descendants()]:
                process.send_signal(signal.SIGKILL)
            servers[role].process.wait()
            servers[role] = launch(role)
            time.sleep(2)  # for the router's health check
        up.set()
        list(asked)
        print(outcomes)
        assert outcomes.keys() <= {"right", "failed"} and outcomes["failed"] <= 8 * 6 and outcomes.total() == count
        for server in servers.values():
            wait_until(lambda url=server.url: metric(url, "vllm:kv_cache_usage_perc") == 0, 20)
        assert metric(servers["kv_consumer"].url, "halimede_kv_transfers_total") > 0
