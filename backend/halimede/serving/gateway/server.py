"""Runs the gateway on uvicorn."""

import gc
from typing import Any

import uvicorn
from fastapi import FastAPI

from halimede.serving.gateway.connection import TimedConnection


def make_server(app: FastAPI, tls: dict[str, Any] | None = None) -> uvicorn.Server:
    """Call `run([socket])` on it, on any thread. Setting `should_exit` ends it, once its replies have been sent."""
    gc.freeze()  # a full collection stalls every client, so it is kept short
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        server_header=False,
        http=TimedConnection,
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they are the ones to close it
        **tls or {},
    )
    return uvicorn.Server(config)
