"""A rank's process: loads its part of the model, then runs the plans that arrive on its link.

The driver sends `start`, `store` and then `plan`, `masks`, `propose`, `encode`, `forget` and `begin`. A rank sends
`alive` all along, `store` if it is rank 0, `ready`, `result` and `proposed` if it samples, `encoded`, `done`, and last
`failed`.
"""

import contextlib
import ctypes
import gc
import ipaddress
import json
import os
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import psutil

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.protocol.errors import LoadError
from halimede.workers.connection import Connection
from halimede.workers.wire import read_plan, write_result

if TYPE_CHECKING:
    from halimede.runner.runner import ModelRunner

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A signal to the whole process group must leave the ranks running, so that the engine can drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    brief = json.load(sys.stdin)
    config, link = EngineConfig(**brief["config"]), Connection(socket.socket(fileno=brief["link"]))
    threading.Thread(target=_beat, args=(link, min(config.rank_timeout / 5, 60)), daemon=True).start()
    with _last_word(link):
        _serve(_load(config, brief, link), link)


@contextlib.contextmanager
def _last_word(link: Connection) -> Iterator[None]:
    """Any failure ends the process, and with it a device context that may be spoilt."""
    try:
        yield
    except BaseException as error:
        if not link.hung_up():
            if not isinstance(error, LoadError):
                traceback.print_exc()
            with contextlib.suppress(OSError):
                link.send("failed", str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}")
    os._exit(1)  # at once: a clean exit would wait for peers that may be gone


def _beat(link: Connection, interval: float) -> None:
    with contextlib.suppress(OSError):
        while not link.hung_up(interval):
            link.send("alive")
    os._exit(0)


def _load(config: EngineConfig, brief: dict[str, Any], link: Connection) -> "ModelRunner":
    # These take seconds to import, so the heartbeat starts first.
    import torch.distributed as dist

    from halimede.parallel.distributed import NO_TIMEOUT, DistributedCommunicator
    from halimede.parallel.state import ParallelState
    from halimede.runner.platform import choose_device
    from halimede.runner.runner import ModelRunner

    layout, replica, rank = plan_layout(config), brief["replica"], brief["rank"]
    tp, index = config.tensor_parallel_size, layout.devices[replica, rank]
    parallel = ParallelState(rank % tp, tp, rank // tp, config.pipeline_parallel_size)
    device, communicator = choose_device(config, index), None

    _, address = link.receive()
    host = link.socket.getsockname()[0] if layout.node else None
    if len(layout.nodes[replica]) > 1:
        address = address or link.socket.getsockname()[0]
        _use_interface(address)
        if rank == 0:  # on a socket of our own, since the store would listen on every address
            listener = socket.create_server((address, 0), family=socket.getaddrinfo(address, 0)[0][0])
            port = listener.getsockname()[1]
            store = dist.TCPStore(address, port, None, True, NO_TIMEOUT, master_listen_fd=listener.detach())
            link.send("store", address, port)
        else:
            _, first, port = link.receive()
            store = dist.TCPStore(first, port, timeout=NO_TIMEOUT)
        near, region = layout.ranks(replica, layout.node), None
        if device.type == "cpu" and config.kernels != "gpu" and len(near) > 1:
            from halimede.kernels.cpu.target import HOST

            if HOST:
                from halimede.kernels.cpu.collective import Region

                region = Region(brief["memory"], near)
        communicator = DistributedCommunicator(parallel, store, device, region, config.batch_invariant)
    runner = ModelRunner(config, open_checkpoint(config), parallel, communicator, index, brief["promised"], host)
    link.send("ready", asdict(runner.capabilities), asdict(runner.footprint))
    return runner


def _use_interface(address: str) -> None:
    """Left alone, gloo listens on the address of the host's name, which may be public or out of the others' reach."""
    for name, addresses in psutil.net_if_addrs().items():
        own = [entry.address.partition("%")[0] for entry in addresses]
        if address in own or (ipaddress.ip_address(address).is_loopback and "127.0.0.1" in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def _serve(runner: "ModelRunner", link: Connection) -> None:
    gc.freeze()  # or a full collection would walk all of torch in the middle of a step

    def answer() -> None:
        result = runner.collect()
        if runner.parallel.samples:
            link.send("result", write_result(result))

    def answer_all() -> None:
        with _last_word(link):
            while started.get():
                answer()

    # A device's step is waited for on another thread, so that this one can queue the next behind it.
    started: queue.SimpleQueue[bool] = queue.SimpleQueue()
    if queued := runner.model.platform.queued:
        threading.Thread(target=answer_all, daemon=True).start()
    finish = partial(started.put, True) if queued else answer
    while True:
        match link.receive():
            case ["plan", values]:
                runner.submit(read_plan(values))
                if not runner.awaits_masks:
                    finish()
            case ["masks", masks]:
                runner.constrain(masks)
                finish()
            case ["propose", values, masks]:
                proposed = runner.propose(read_plan(values), masks)
                if runner.parallel.samples:
                    link.send("proposed", *proposed)
            case ["encode", key, image]:
                runner.encode(key, image, partial(link.send, "encoded", key))
            case ["forget", keys]:
                runner.forget(keys)
            case ["begin", number, job, arguments]:
                runner.begin(job, arguments, partial(link.send, "done", number))


if __name__ == "__main__":
    main()
