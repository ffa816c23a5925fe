"""Runs the gateway on uvicorn."""

import gc
from typing import Any

import uvicorn
from fastapi import FastAPI


def make_server(app: FastAPI, drain_seconds: float = 20, tls: dict[str, Any] | None = None) -> uvicorn.Server:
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
        **tls or {},
    )
    return uvicorn.Server(config)
