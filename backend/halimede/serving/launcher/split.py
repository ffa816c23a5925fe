"""Runs a prefiller, a decoder and vllm-router on this machine, and ends them together."""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from loguru import logger

from halimede.config.host import end_with_parent
from halimede.protocol.errors import LoadError
from halimede.protocol.http import is_healthy
from halimede.serving.launcher.ports import address, claim, reserve
from halimede.serving.launcher.router import router_command, split_workers
from halimede.serving.launcher.signals import StopSignals
from halimede.serving.launcher.supervisor import TICK_SECONDS

_LOCAL = "127.0.0.1"
_EXIT_SECONDS = 10


def serve_split(host: str, port: int, prefill: Sequence[str], decode: Sequence[str], timeout: float | None) -> None:
    """`prefill` and `decode` are the arguments of each one's `halimede serve`, but for addresses."""
    children: dict[str, subprocess.Popen[bytes]] = {}
    signals = StopSignals(timeout)

    def start(name: str, *command: str) -> None:
        children[name] = subprocess.Popen(command, start_new_session=True, preexec_fn=_end_with_parent)

    def goes_on() -> bool:
        for name, child in children.items():
            if child.poll() is not None and not signals.received:
                raise LoadError(f"the {name} ended with status {child.returncode}")
        time.sleep(TICK_SECONDS)
        return not signals.received

    def wait_for(where: str, *ports: int) -> bool:
        while goes_on():
            if all(is_healthy(where, each, 2) for each in ports):
                return True
        return False

    with ExitStack() as held:
        port = claim(held, host, "--port", port).getsockname()[1]
        signals.listen()
        held.callback(_stop, children, signals)
        first, second, metrics = (reserve(held, _LOCAL).getsockname()[1] for _ in range(3))
        for name, words, own in (("prefiller", prefill, first), ("decoder", decode, second)):
            triton = [] if "--no-triton" in words else [f"--{kind}-port=0" for kind in ("grpc", "http", "metrics")]
            serve = sys.executable, "-m", "halimede.cli", "serve", *triton
            start(name, *serve, *words, f"--host={_LOCAL}", f"--port={own}")
        if not wait_for(_LOCAL, first, second):
            return
        urls = [f"http://{_LOCAL}:{each}" for each in (first, second)]
        start("router", *router_command(host, port, metrics, split_workers(*urls)))
        if wait_for({"0.0.0.0": _LOCAL, "::": "::1"}.get(host, host), port):
            logger.info("Ready: OpenAI API at http://{}; prefiller at {}, decoder at {}", address(host, port), *urls)
        while goes_on():
            pass


def _end_with_parent() -> None:
    end_with_parent(signal.SIGTERM)


def _stop(children: dict[str, "subprocess.Popen[bytes]"], signals: StopSignals) -> None:
    """The router goes first. It takes no more requests, and its open ones still need both servers.

    After a signal they get the time that it allows. If one of the three has failed instead, they get none.
    """
    try:
        for names in (["router"], ["prefiller", "decoder"]):
            ending = [children[name] for name in names if name in children]
            for child in ending:
                child.terminate()
            while signals.received and not signals.overdue and any(child.poll() is None for child in ending):
                time.sleep(TICK_SECONDS)
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and any(child.poll() is None for child in children.values()):
            time.sleep(TICK_SECONDS)
            for child in children.values():
                child.terminate()  # a second signal ends a server's requests
    finally:
        for child in children.values():
            child.kill()
            child.wait()
