"""What splitting prefill does to streams while long prompts arrive, against two ordinary replicas.

    unshare --net sh -c 'ip link set lo up; python -m halimede.benchmarks.split FOLDER'

Each server has one core. Mooncake listens on every interface, so give it a network namespace as above, and a model that
is on disk. The exit status is 0 only if the target is met.
"""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
from prettytable import PrettyTable

from halimede.measure.commands import number, run_script
from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.load import run_load
from halimede.measure.machine import describe_machine
from halimede.measure.processes import Child, Failed, HalimedeServer, reserve_port
from halimede.measure.prompts import random_requests
from halimede.protocol.errors import LoadError
from halimede.serving.launcher.router import router_command, split_workers

STREAMS, STREAM_TOKENS = 16, 256
PROMPTS, PROMPT_TOKENS, PROMPT_SECONDS = 5, 1024, 5.0
MOST_GAP = 0.5
COLUMNS = ("median gap, s", "p99 gap, s", "longest gap, s", "streams' token/s", "long prompts' first token, s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--runs", type=number(int), default=3, help="of each layout")
    args = parser.parse_args()
    print(describe_machine())
    try:
        with ExitStack() as stack:
            layouts = {"split": _start(stack, args.model, True), "replicas": _start(stack, args.model, False)}
            for endpoint in layouts.values():
                run_load(endpoint, random_requests(4, 40, 2, None), 4)
            rounds = np.array([[_run(endpoint) for endpoint in layouts.values()] for _ in range(args.runs)])
    except Failed as error:
        raise LoadError(str(error)) from None
    table = PrettyTable(["layout", *COLUMNS])
    for name, runs in zip([*layouts, "ratio"], [*rounds.swapaxes(0, 1), rounds[:, 0] / rounds[:, 1]], strict=True):
        table.add_row([name, *(f"{np.median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in runs.T)])
    met = np.median(rounds[:, 0, 1] / rounds[:, 1, 1]) <= MOST_GAP
    print(f"{table}\nA p99 gap of at most {MOST_GAP} times the replicas': {'met' if met else 'MISSED'}")
    return 0 if met else 1


def _start(stack: ExitStack, model: str, split: bool) -> OpenAIEndpoint:
    cores, servers = os.sched_getaffinity(0), []
    for core, role in zip(sorted(cores), ("kv_producer", "kv_consumer"), strict=False):
        transfer = {"kv_connector": "MooncakeConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
        flags = ["--threads=1", "--kv-cache-memory-bytes=1G", "--served-model-name=m", "--response-rate=100000"]
        os.sched_setaffinity(0, {core})  # a child inherits it
        servers.append(HalimedeServer(model, flags + [f"--kv-transfer-config={json.dumps(transfer)}"] * split))
        os.sched_setaffinity(0, cores)
        stack.enter_context(closing(servers[-1])).connect()
    urls, port = [f"http://127.0.0.1:{server.port}" for server in servers], reserve_port(stack)
    workers = split_workers(*urls) if split else ["--policy=round_robin", "--worker-urls", *urls]
    router = stack.enter_context(closing(Child(router_command("127.0.0.1", port, reserve_port(stack), workers))))
    router.wait_for_health(port)
    return OpenAIEndpoint(f"http://127.0.0.1:{port}", "m")


def _run(endpoint: OpenAIEndpoint) -> list[float]:
    with ThreadPoolExecutor(1 + PROMPTS) as threads:
        streaming, reading = (
            threads.submit(run_load, endpoint, random_requests(STREAMS, 8, STREAM_TOKENS, None), STREAMS),
            [],
        )
        for index, request in enumerate(random_requests(PROMPTS, PROMPT_TOKENS, 4, None)):
            time.sleep(PROMPT_SECONDS if index else 2)
            reading.append(threads.submit(run_load, endpoint, [request], 1))
    streams, prompts = streaming.result(), [trace for each in reading for trace in each.result().returned]
    if len(prompts) < PROMPTS or sum(trace.tokens for trace in streams.returned) != STREAMS * STREAM_TOKENS:
        raise Failed("some requests failed")
    gaps = np.concatenate([np.diff(trace.times) for trace in streams.returned])
    first = statistics.median(trace.times[0] - trace.sent for trace in prompts)
    return [*np.percentile(gaps, [50, 99, 100]), streams.token_rate, first]


if __name__ == "__main__":
    run_script(main)
