import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from http.client import HTTPConnection

import pytest

from halimede.protocol import schema
from halimede.protocol.errors import RequestError
from halimede.protocol.params import SamplingParams
from halimede.serving.client import AsyncClient, Client
from tests.servers import wait_until
from tests.serving.triton.streams import ENDLESS, Failed, Stream, ask, joined

SHORT = {"max_tokens": 24, "ignore_eos": True}


def stats(triton):
    with Client(triton.grpc) as client:
        return client.describe()["stats"]


def wait_idle(triton):
    wait_until(lambda: not any(stats(triton)[name] for name in ("waiting", "running", "blocks_used")))


def test_tokens_are_merged_to_keep_the_budget(triton):
    began = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: ask(triton, ENDLESS | {"max_tokens": 300}, INPUT_IDS=[7]), range(4)))
    allowed = 20 * (time.monotonic() - began) + 4 * 4  # the fixture's rate, and each stream's first and last ones
    assert sum(map(len, outputs)) <= allowed
    assert [joined(output) for output in outputs] == [joined(outputs[0])] * 4 and len(joined(outputs[0])) == 300


def test_ids_are_the_callers_and_a_cancel_touches_nobody_else(triton):
    solo = [joined(ask(triton, SHORT, INPUT_IDS=[10 + index])) for index in range(4)]
    ids = ["1", "1", "", ""]
    with ExitStack() as opened:
        with Stream(triton) as leaving:
            leaving.send(ENDLESS, "1", INPUT_IDS=[9]).receive()
            streams = [opened.enter_context(Stream(triton)).send(SHORT, ids[i], INPUT_IDS=[10 + i]) for i in range(4)]
        outputs = [stream.responses() for stream in streams]
    assert [joined(output) for output in outputs] == solo
    assert [output[0]["id"] for output in outputs] == ids
    wait_idle(triton)


def test_a_client_that_half_closes_gets_everything(triton):
    with Stream(triton) as stream:
        stream.send(ENDLESS | {"max_tokens": 600}, INPUT_IDS=[7]).client.stop_stream()
        assert len(joined(stream.responses())) == 600


def test_work_stops_when_a_client_leaves_an_unstreamed_request(triton):
    with Stream(triton) as stream:
        stream.send(ENDLESS, text_input="hi")
        wait_until(lambda: stats(triton)["running"])
    wait_idle(triton)


def test_work_stops_when_an_http_stream_is_dropped(triton):
    connection = HTTPConnection("127.0.0.1", triton.http_port, timeout=120)
    body = '{"text_input": "hi", "stream": true, "ignore_eos": true}'
    connection.request("POST", "/v2/models/tiny/generate_stream", body)
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    connection.close()
    wait_idle(triton)


@pytest.mark.parametrize("deadline", [{"timeout": 200_000}, {"sampling_parameters": {"timeout": 0.2}}])
def test_a_deadline_ends_a_request(triton, deadline):
    with Stream(triton) as stream, pytest.raises(Failed, match=r"^deadline_exceeded"):
        stream.send(ENDLESS, INPUT_IDS=[7], **deadline).responses()


def test_a_client_that_stops_reading_holds_nobody_up(triton):
    sampling = SamplingParams(**ENDLESS, logprobs=20, n=8)
    with Client(triton.grpc) as client:
        before = stats(triton)["generated_tokens"]
        stalled = client.call(schema.GenerateRequest(prompts=[[7]], sampling=sampling, stream=True))
        next(stalled)
        wait_until(lambda: stats(triton)["generated_tokens"] - before > 6000, 120)  # more than gRPC's window holds
        assert len(joined(ask(triton, SHORT, INPUT_IDS=[8]))) == 24
        stalled.close()
    wait_idle(triton)


def test_cancellation_racing_completion(triton):
    """With the gateway's client. A cancel by gRPC itself can, rarely, deadlock Triton 2.51 whatever the backend."""

    async def race(client, seeds):
        for seed in seeds:
            chance = random.Random(seed)
            sampling = SamplingParams(max_tokens=chance.randint(1, 3), ignore_eos=True)
            async with aclosing(
                client.call(schema.GenerateRequest(prompts=[[7]], sampling=sampling, stream=True))
            ) as replies:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(anext(replies), 60 if seed % 2 else 0.001 + chance.random() * 0.02)

    async def race_all():
        client = AsyncClient(triton.grpc)
        await client._find()  # or a call that times out meanwhile would never be sent
        await asyncio.gather(*(race(client, range(start, 2000, 16)) for start in range(16)))
        await asyncio.to_thread(wait_until, lambda: triton.metric("halimede_requests_total") >= before + 2000)
        await client.close()

    before = triton.settled_metric("halimede_requests_total")
    asyncio.run(race_all())
    wait_idle(triton)
    assert triton.settled_metric("halimede_requests_total") == before + 2000  # each ended, and once
    assert len(joined(ask(triton, SHORT, INPUT_IDS=[8]))) == 24


def test_a_call_is_cancelled_by_its_id(triton):
    with Client(triton.grpc) as client:
        calls = [
            client.call(
                schema.GenerateRequest(prompts=[[7]], sampling=SamplingParams(**ENDLESS), stream=True, call_id=x * 16)
            )
            for x in "ab"
        ]
        assert not any(next(call)["final"] for call in calls)
        for call, x, left in zip(calls, "ab", (1, 0), strict=True):
            client.ask(schema.CancelRequest(call_id=x * 16))
            with pytest.raises(RequestError, match=r"^cancelled"):
                list(call)
            wait_until(lambda left=left: stats(triton)["running"] == left)


def test_metrics(triton):
    wait_idle(triton)
    changes = {
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "generated_tokens_total": 48,
        "preemptions_total": 0,
        "requests_total": 3,
        "time_to_first_token_seconds_count": 2,
        "time_per_output_token_seconds_count": 2,
        "kv_blocks_used": 0,
    }
    triton.settled_metric("halimede_requests_total")
    before = {name: triton.metric(f"halimede_{name}") for name in changes}
    for _ in range(2):
        ask(triton, SHORT, INPUT_IDS=list(range(900, 940)))
    with pytest.raises(Failed):
        ask(triton, INPUT_IDS=[])
    wait_until(lambda: {name: triton.metric(f"halimede_{name}") - before[name] for name in changes} == changes)
    with Stream(triton) as stream:
        stream.send(ENDLESS, INPUT_IDS=[7])
        wait_until(lambda: triton.metric("halimede_requests_running") == 1)
        assert 0 < wait_until(lambda: triton.metric("halimede_kv_cache_usage_ratio")) < 1
        assert (triton.metric("halimede_requests_waiting"), triton.metric("halimede_ready")) == (0, 1)


def test_a_clients_streams_share_responses_and_lose_nothing(triton):
    def call(index):
        sampling = SamplingParams(
            ignore_eos=True, seed=index, max_tokens=400 + 9 * index, logprobs=[None, 20][index % 8 == 7]
        )
        return schema.GenerateRequest(prompts=[[7 + index]], sampling=sampling, stream=True)

    async def read(client, index):
        seen = []
        async with aclosing(client.call(call(index))) as replies:
            async for reply in replies:
                seen.append(reply["choices"][0]["token_ids"])
                if index % 8 == 3 and len(seen) == 2:  # its stream may be carrying the others' responses
                    break
        return seen

    async def read_all():
        client = AsyncClient(triton.grpc)
        found = await asyncio.gather(*(read(client, index) for index in range(24)))
        await client.close()
        return found, client._heard

    found, heard = asyncio.run(read_all())
    with Client(triton.grpc) as alone:  # it asks for no group, as the first release's gateway does not
        for index, parts in enumerate(found):
            whole = alone.ask(call(index).model_copy(update={"stream": False}))["choices"][0]["token_ids"]
            tokens = [token for part in parts for token in part]
            assert tokens == (whole[: len(tokens)] if index % 8 == 3 else whole)
    assert heard < sum(map(len, found)) / 2
