"""What splitting prefill does to streams while long prompts arrive, against two ordinary replicas.

    unshare --net sh -c 'ip link set lo up; python -m halimede.benchmarks.split FOLDER'

Each server has one core. Mooncake listens on every interface, so give it a network namespace as above, and a model that
is on disk. The exit status is 0 only if the target is met at the higher load.
"""

import argparse
import json
import os
import statistics
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import numpy as np
from prettytable import PrettyTable

from halimede.benchmarks.alternating import spread
from halimede.measure.commands import number, run_script
from halimede.measure.endpoints.openai import OpenAIEndpoint
from halimede.measure.load import run_load
from halimede.measure.machine import describe_machine
from halimede.measure.processes import Child, Failed, HalimedeServer, reserve_port
from halimede.measure.prompts import random_requests
from halimede.protocol.errors import LoadError
from halimede.serving.launcher.router import router_command, split_workers

STREAMS, STREAM_TOKENS = 16, 256
PROMPT_TOKENS = 1024
LOADS = (0.4, 0.8)  # shares of one core's time that the long prompts take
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
            alone = min(_first_token(layouts["replicas"]) for _ in range(3))
            print(f"A long prompt alone takes {alone:.2f} s")
            for load in LOADS:
                rounds = [[_run(endpoint, alone / load) for endpoint in layouts.values()] for _ in range(args.runs)]
                met = _report(np.array(rounds), list(layouts), alone / load)
    except Failed as error:
        raise LoadError(str(error)) from None
    return 0 if met else 1


def _report(rounds: np.ndarray, names: list[str], period: float) -> bool:
    table = PrettyTable([f"a prompt each {period:.1f} s", *COLUMNS])
    for name, runs in zip([*names, "ratio"], [*rounds.swapaxes(0, 1), rounds[:, 0] / rounds[:, 1]], strict=True):
        table.add_row([name, *map(spread, runs.T)])
    met = bool(np.median(rounds[:, 0, 1] / rounds[:, 1, 1]) <= MOST_GAP)
    print(f"{table}\nA p99 gap of at most {MOST_GAP} times the replicas': {'met' if met else 'MISSED'}", flush=True)
    return met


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


def _first_token(endpoint: OpenAIEndpoint) -> float:
    (trace,) = run_load(endpoint, random_requests(1, PROMPT_TOKENS, 4, None), 1).traces
    if trace.error:
        raise Failed(trace.error)
    return trace.times[0] - trace.sent


def _run(endpoint: OpenAIEndpoint, period: float) -> list[float]:
    """Long prompts keep coming for as long as the streams run."""
    with ThreadPoolExecutor(64) as threads:
        streaming = threads.submit(run_load, endpoint, random_requests(STREAMS, 8, STREAM_TOKENS, None), STREAMS)
        prompts: list[Future[float]] = []
        while not wait([streaming], period if prompts else 1).done:
            prompts.append(threads.submit(_first_token, endpoint))
    streams = streaming.result()
    if sum(trace.tokens for trace in streams.returned) != STREAMS * STREAM_TOKENS:
        raise Failed("some streams failed")
    gaps = np.concatenate([np.diff(trace.times) for trace in streams.returned])
    return [
        *np.percentile(gaps, [50, 99, 100]),
        streams.token_rate,
        statistics.median(each.result() for each in prompts),
    ]


if __name__ == "__main__":
    run_script(main)
