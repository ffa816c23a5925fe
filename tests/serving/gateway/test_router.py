"""The real vllm-router in front of two servers."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from halimede.measure.prompts import random_text
from tests.servers import fetch, halimede_serve, vllm_router, wait_until
from tests.serving.gateway.test_operations import total

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:deprecated")]

POLICIES = [
    "random",
    "round_robin",
    "cache_aware",
    "kv_aware",
    "power_of_two",
    "consistent_hash",
    "sticky_least_loaded",
]
USER = [{"role": "user", "content": "Count from one to fifty."}]
GREEDY = {"model": "llm", "temperature": 0}


def start(model):
    return halimede_serve(model, "--served-model-name=llm", "--threads=1", "--kv-cache-memory-bytes=400M")


@pytest.fixture(scope="module")
def pair(smollm2):
    with start(smollm2) as first, start(smollm2) as second:
        yield first, second


@contextmanager
def router(servers, policy):
    with vllm_router(f"--policy={policy}", "--worker-urls", *(server.url for server in servers)) as running:
        yield openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0, timeout=120)


def metric(server, name):
    return total(fetch(f"{server.url}/metrics")[1], f"vllm:{name}")


def answers(client):
    chunks = client.chat.completions.create(messages=USER, max_tokens=8, stream=True, **GREEDY)
    return [
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        client.chat.completions.create(messages=USER, max_tokens=8, **GREEDY).choices[0].message.content,
        client.responses.create(input=USER[0]["content"], max_output_tokens=8, **GREEDY).output_text,
        client.completions.create(prompt="One, two,", max_tokens=8, **GREEDY).choices[0].text,
        "".join(
            chunk.choices[0].text
            for chunk in client.completions.create(prompt="One, two,", max_tokens=8, stream=True, **GREEDY)
        ),
    ]


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_gives_one_servers_answers(pair, policy):
    direct = answers(openai.OpenAI(base_url=f"{pair[0].url}/v1", api_key="none"))
    with router(pair, policy) as client:
        assert answers(client) == direct and all(direct)
    assert not any("status=4" in line for server in pair for line in server.log().splitlines() if "POST" in line)


def test_the_cache_aware_policy_finds_more_prefixes_than_round_robin(pair):
    shares = {}
    for seed, policy in enumerate(("round_robin", "cache_aware")):
        rng, cached, read = random.Random(seed), 0, 0
        topics = [random_text(200, rng) for _ in range(5)]
        with router(pair, policy) as client:
            for turn in range(3):
                for topic in topics:
                    messages = [{"role": "user", "content": f"{topic} Question {turn}."}]
                    usage = client.chat.completions.create(messages=messages, max_tokens=1, **GREEDY).usage
                    cached, read = cached + usage.prompt_tokens_details.cached_tokens, read + usage.prompt_tokens
        shares[policy] = cached / read
    print(shares)
    assert shares["cache_aware"] > shares["round_robin"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_loses_only_its_open_streams_and_a_drain_loses_none(pair, smollm2, how):
    begun = threading.Semaphore(0)

    def whole(length):
        try:
            chunks = client.chat.completions.create(
                messages=USER, max_tokens=length, stream=True, extra_body={"ignore_eos": True}, **GREEDY
            )
            first = next(chunks)
            begun.release()
            return [first, *chunks][-1].choices[0].finish_reason == "length"
        except (openai.APIError, httpx.HTTPError):
            return False

    with start(smollm2) as doomed, router([pair[0], doomed], "round_robin") as client, ThreadPoolExecutor(8) as pool:
        long = [pool.submit(whole, 200) for _ in range(6)]
        assert all(begun.acquire(timeout=60) for _ in long)
        on_it = metric(doomed, "num_requests_running")
        started = doomed.descendants()
        for process in [doomed.process, *(started if how == signal.SIGKILL else ())]:
            process.send_signal(how)
        assert all(whole(2) for _ in range(20))
        assert on_it == 3 and sum(not each.result() for each in long) == (on_it if how == signal.SIGKILL else 0)
        wait_until(lambda: doomed.process.poll() is not None)
