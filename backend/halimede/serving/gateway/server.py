"""Runs the gateway on uvicorn."""

import gc
import os
from collections.abc import Sequence

import uvicorn
from fastapi import FastAPI

from halimede.protocol.errors import LoadError


def api_keys(given: Sequence[str] | None) -> list[str]:
    """The keys from --api-key, else from the environment, which keeps them out of the list of processes."""
    from_environment = [os.environ[name] for name in ("HALIMEDE_API_KEY", "VLLM_API_KEY") if os.environ.get(name)]
    keys = [key.strip() for key in given or from_environment[:1]]
    if not all(keys):
        raise LoadError("api_key: is empty")
    return keys


def make_server(app: FastAPI, drain_seconds: float = 20) -> uvicorn.Server:
    """Call `run([socket])` on it, on any thread. Setting `should_exit` drains it, as SIGTERM does on the main one."""
    gc.freeze()  # a full collection stalls every client, so it is kept short
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        server_header=False,
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they are the ones to close it
        timeout_graceful_shutdown=max(1, round(drain_seconds)),
    )
    return uvicorn.Server(config)
