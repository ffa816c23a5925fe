"""vllm-router's command line, for servers on this machine."""

import sys
from collections.abc import Sequence


def router_command(host: str, port: int, metrics_port: int, workers: Sequence[str]) -> list[str]:
    """`workers` are its flags that name the servers."""
    listening = f"--host={host}", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"
    quiet = "--worker-startup-check-interval=1", "--log-level=warning"
    return [sys.executable, "-m", "vllm_router.launch_router", *listening, *quiet, *workers]


def split_workers(prefiller: str, decoder: str) -> list[str]:
    return ["--vllm-pd-disaggregation", "--decode", decoder, "--prefill", prefiller]
