"""The way from `halimede upgrade` to the launcher of a running server: a local socket that only its user may use."""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError, RequestError

_MOST_BYTES = 1 << 20

Revise = Callable[[list[str], bool], tuple[EngineConfig, Callable[[], None]]]
"""From new flags, and whether they are the whole line: the settings, and what to call once these are in force."""


def socket_name(host: str, port: int) -> str:
    return f"\0halimede upgrade {host} {port}"


def ask_to_upgrade(host: str, port: int, words: list[str], whole: bool) -> Iterator[str]:
    """The launcher's reports. Raises LoadError unless the new version serves."""
    with socket.socket(socket.AF_UNIX) as link:
        try:
            link.connect(
                socket_name(
                    str(socket.getaddrinfo(host, port, socket.AF_INET6 if ":" in host else socket.AF_INET)[0][4][0]),
                    port,
                )
            )
        except OSError:
            raise LoadError(f"no `halimede serve` with an engine has --host {host} and --port {port} here") from None
        if not _is_own_user(link):
            raise LoadError("that server is another user's")
        link.sendall(_line(words=words, whole=whole))
        with link.makefile("rb") as reports:
            for report in map(json.loads, reports):
                if "error" in report:
                    raise LoadError(f"{report['error']}. The old version serves on")
                yield report["text"]
                if report.get("done"):
                    return
    raise LoadError("the server ended")


class Upgrades:
    """Takes one at a time. `switch` has the engine load these settings beside its own, and raises RequestError."""

    def __init__(self, config: EngineConfig, revise: Revise, switch: Callable[[EngineConfig], None]) -> None:
        self._config, self._revise, self._switch = config, revise, switch

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[None]:
        with ExitStack() as held:
            if sys.platform == "linux":
                listener = held.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(socket_name(host, port))
                listener.listen()
                held.callback(listener.shutdown, socket.SHUT_RDWR)
                threading.Thread(target=self._accept, args=(listener,), name="halimede-upgrades", daemon=True).start()
            yield

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as link, suppress(OSError, ValueError, LookupError):
                    if _is_own_user(link):
                        self._serve(link)

    def _serve(self, link: socket.socket) -> None:
        def say(**report: Any) -> None:
            with suppress(OSError):  # the upgrade goes on without its caller
                link.sendall(_line(**report))

        link.settimeout(10)
        with link.makefile("rb") as lines:
            asked = json.loads(lines.readline(_MOST_BYTES))
        try:
            config, commit = self._revise(asked["words"], asked["whole"])
            config = _after(self._config, config)
            _check_fit(config)
            say(text=f"Loading {config.model} beside the running version")
            self._switch(config)
        except (LoadError, RequestError) as error:
            problem = error.message if isinstance(error, RequestError) else str(error)
            logger.error("The upgrade failed, and the old version serves on: {}", problem)
            return say(error=problem)
        commit()
        self._config = config
        logger.info("New requests now go to {}", config.model)
        say(text="The new version serves. The old one is unloaded after its last request", done=True)


def _after(old: EngineConfig, new: EngineConfig) -> EngineConfig:
    """With adapters, a server answers only to its listed names. So the old one stays among them."""
    for each in (old, new):
        if each.kv_transfer_config or each.node_rank is not None or (each.nnodes or 1) > 1:
            raise LoadError("two versions cannot share the ports of kv_transfer_config or of several nodes")
    if new.served_model_name or not (new.enable_lora or new.lora_modules):
        return new
    names = {old.served_model_name or old.model, *old.served_model_aliases, *new.served_model_aliases} - {new.model}
    return new.model_copy(update={"served_model_aliases": tuple(sorted(names))})


def _check_fit(config: EngineConfig) -> None:
    settings = config.model_dump_json(exclude_unset=True)
    checked = subprocess.run(
        [sys.executable, "-m", "halimede.llm.fit"], input=settings, stdout=subprocess.PIPE, text=True, check=False
    )
    if checked.returncode:
        raise LoadError(checked.stdout.strip() or f"checking the settings ended with status {checked.returncode}")


def _is_own_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()


def _line(**fields: Any) -> bytes:
    return json.dumps(fields).encode() + b"\n"
