"""`python -m halimede.benchmarks.tenants`: one tenant's first-token time while another floods the gateway.

It also fills the store of responses with a million turns, and reports the memory that this took.
"""

import argparse
import asyncio
import json
import random
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from halimede.measure.commands import number
from halimede.protocol import schema
from halimede.serving.dialects.openai.responses import Responses
from halimede.serving.dialects.store import History, ResponseStore
from halimede.serving.gateway.settings import GatewaySettings

_SLOTS, _PROMPT, _OUTPUT = 16, 64, 64
_PROBES = 15


@contextmanager
def _server(model: str, keys: list[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tenants.yaml")).write_text(
            json.dumps([{"name": str(i), "keys": key} for i, key in enumerate(keys)])
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = [
            "--port",
            str(port),
            "--tenants",
            str(file),
            "--max-num-seqs",
            str(_SLOTS),
            "--disable-uvicorn-access-log",
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "halimede.cli", "serve", model, *flags, "--shutdown-timeout", "1"]
        ) as process:
            try:
                while process.poll() is None:
                    with suppress(httpx.HTTPError):
                        if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                            break
                    time.sleep(0.5)
                yield f"http://127.0.0.1:{port}/v1/completions"
            finally:
                process.terminate()


async def _first_token(client: httpx.AsyncClient, url: str, key: str, tokens: int) -> float:
    body = {"prompt": random.choices(range(100, 1000), k=_PROMPT), "max_tokens": tokens, "ignore_eos": True}
    began, first = time.perf_counter(), 0.0
    async with client.stream(
        "POST", url, json=body | {"stream": True}, headers={"Authorization": f"Bearer {key}"}
    ) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            first = first or line.startswith("data:") * (time.perf_counter() - began)
    return first


async def _beside(streams: int, url: str, keys: list[str]) -> list[float]:
    """The second tenant's first-token times, while the first keeps so many requests open."""

    async def flood() -> None:
        async with httpx.AsyncClient(trust_env=False, timeout=None, verify=False) as own:  # plain HTTP
            while True:
                await _first_token(own, url, keys[0], random.randint(_OUTPUT // 2, _OUTPUT * 3 // 2))

    tasks, times = [asyncio.create_task(flood()) for _ in range(streams)], []
    await asyncio.sleep(5)
    async with httpx.AsyncClient(trust_env=False, timeout=600) as client:
        for _ in range(_PROBES):
            times.append(await _first_token(client, url, keys[1], 4))
            await asyncio.sleep(random.uniform(0.1, 0.5))
    failed = [task for task in tasks if task.done()]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in failed:
        task.result()
    await asyncio.sleep(5)  # the server drops what was left
    return times


def stored_megabytes(turns: int) -> float:
    """The growth of this process under the default bound."""
    store, before = (
        ResponseStore(GatewaySettings.store_bytes, GatewaySettings.store_seconds),
        psutil.Process().memory_info().rss,
    )
    usage: schema.Usage = {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1}
    for turn in range(turns):
        dialect = Responses({"input": "q" * random.randrange(2000)}, "m", History(store, bytes([turn % 7])))
        choice: schema.ChoiceDelta = {"index": 0, "text": "a" * random.randrange(2000), "finish_reason": "stop"}
        dialect.write({"choices": [choice], "usage": usage, "final": True})
    return (psutil.Process().memory_info().rss - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--flood", type=number(int), default=1000, help="requests that the first tenant keeps open")
    parser.add_argument("--pairs", type=number(int), default=3)
    parser.add_argument("--turns", type=number(int), default=1_000_000)
    args, keys = parser.parse_args(), [secrets.token_hex(16) for _ in range(2)]
    with _server(args.model, keys) as url:
        for _ in range(args.pairs):
            fair, flooded = (statistics.median(asyncio.run(_beside(n, url, keys))) for n in (_SLOTS // 2, args.flood))
            print(f"First token: {fair:.3f} s at a fair share, {flooded:.3f} s in a flood: {flooded / fair:.2f} times")
    grown, bound = stored_megabytes(args.turns), GatewaySettings.store_bytes >> 20
    print(f"{args.turns:,} stored turns: {grown:.0f} MiB, under a bound of {bound}")


if __name__ == "__main__":
    main()
