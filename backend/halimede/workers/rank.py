"""A rank's process: loads its part of the model, then runs the plans that arrive on its link."""

import contextlib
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
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np
import psutil

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.host import end_with_parent
from halimede.config.layout import plan_layout
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import Job
from halimede.protocol.weights import WeightUpdate
from halimede.workers import messages
from halimede.workers.connection import Connection
from halimede.workers.process import Brief

if TYPE_CHECKING:
    from halimede.runner.runner import ModelRunner


def main() -> None:
    # A signal to the whole process group must leave the ranks running, so that the engine can drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    end_with_parent(signal.SIGKILL)
    brief = Brief(**json.load(sys.stdin))
    config, link = EngineConfig(**brief.config), Connection(socket.socket(fileno=brief.link), messages.ToRank)
    threading.Thread(target=_beat, args=(link, min(config.rank_timeout / 5, 60)), daemon=True).start()
    with _last_word(link):
        _Server(_load(config, brief, link), link).serve()


@contextlib.contextmanager
def _last_word(link: Connection) -> Iterator[None]:
    """Any failure ends the process, and with it a device context that may be spoilt."""
    try:
        yield
    except BaseException as error:
        if not link.hung_up():
            if not isinstance(error, LoadError):
                traceback.print_exc()
            reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
            with contextlib.suppress(OSError):
                link.send(messages.RankFailed(reason.encode(errors="backslashreplace").decode()))
    os._exit(1)  # at once: a clean exit would wait for peers that may be gone


def _beat(link: Connection, interval: float) -> None:
    with contextlib.suppress(OSError):
        while not link.hung_up(interval):
            link.send(messages.Alive())
    os._exit(0)


def _load(config: EngineConfig, brief: Brief, link: Connection) -> "ModelRunner":
    # These take seconds to import, so the heartbeat starts first.
    import torch.distributed as dist

    from halimede.parallel.distributed import NO_TIMEOUT, DistributedCommunicator
    from halimede.parallel.state import ParallelState
    from halimede.parallel.store import serve_store
    from halimede.runner.loading.platform import choose_device
    from halimede.runner.runner import ModelRunner

    layout, replica, rank = plan_layout(config), brief.replica, brief.rank
    tp, index = config.tensor_parallel_size, layout.devices[replica, rank]
    parallel = ParallelState(rank % tp, tp, rank // tp, config.pipeline_parallel_size)
    device, communicator = choose_device(config, index), None
    if device.type == "cpu" and brief.cores:  # before the threads that compute are started, which inherit it
        os.sched_setaffinity(0, brief.cores)

    address = link.receive().address
    host = link.socket.getsockname()[0] if layout.node else None
    if len(layout.nodes[replica]) > 1:
        address = address or link.socket.getsockname()[0]
        _use_interface(address)
        if rank == 0:
            store, port = serve_store(address, NO_TIMEOUT)
            link.send(messages.StoreAddress(address, port))
        else:
            first: messages.StoreAddress = link.receive()
            store = dist.TCPStore(first.host, first.port, timeout=NO_TIMEOUT)
        near, region = layout.ranks(replica, layout.node), None
        if device.type == "cpu" and config.kernels != "gpu" and len(near) > 1:
            from halimede.kernels.cpu.runtime.target import HOST

            if HOST:
                from halimede.kernels.cpu.runtime.collective import Region

                region = Region(brief.memory, near)
        symmetric = layout.nnodes == 1 and config.tuning_seconds != 0
        communicator = DistributedCommunicator(parallel, store, device, region, config.batch_invariant, symmetric)
    checkpoint = replace(open_checkpoint(config), update=msgspec.convert(brief.update, WeightUpdate | None))
    runner = ModelRunner(config, checkpoint, parallel, communicator, index, brief.promised, host)
    link.send(messages.Ready(runner.capabilities, runner.footprint))
    return runner


def _use_interface(address: str) -> None:
    """Left alone, gloo listens on the address of the host's name, which may be public or out of the others' reach."""
    for name, addresses in psutil.net_if_addrs().items():
        own = [entry.address.partition("%")[0] for entry in addresses]
        if address in own or (ipaddress.ip_address(address).is_loopback and "127.0.0.1" in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


class _Server:
    def __init__(self, runner: "ModelRunner", link: Connection) -> None:
        self._runner, self._link = runner, link
        self._samples, self._queued = runner.model.rank.parallel.samples, runner.model.platform.queued
        self._device = runner.model.kernels.device
        self._started: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def serve(self) -> None:
        gc.freeze()  # or a full collection would walk all of torch in the middle of a step
        if self._queued:  # a device's step is waited for on another thread, so that this one can queue the next
            threading.Thread(target=self._answer_all, daemon=True).start()
        while True:
            self._handle(self._link.receive())

    def _handle(self, message: messages.ToRank) -> None:
        runner, send = self._runner, self._link.send
        match message:
            case messages.RunStep(plan):
                runner.submit(plan, self._await_masks)
                if self._queued:
                    self._started.put(True)
                else:
                    self._answer()
            case messages.Propose(plan, masks):
                proposed = runner.propose(plan, masks)
                if self._samples:
                    send(messages.Proposed(proposed))
            case messages.Encode(key, image):
                runner.encode(key, image, lambda error: send(messages.Encoded(key, error)))
            case messages.Forget(keys):
                runner.forget(keys)
            case messages.BeginJob(number, job):
                runner.begin(
                    cast(Job[Any], job), lambda error, results: send(messages.JobEnded(number, error, results))
                )

    def _await_masks(self) -> np.ndarray:
        """Another thread's job may come first."""
        while not isinstance(message := self._link.receive(), messages.StepMasks):
            self._handle(message)
        return message.masks

    def _answer(self) -> None:
        result = self._runner.collect()
        if self._samples:
            self._link.send(messages.Stepped(result))

    def _answer_all(self) -> None:
        from halimede.kernels.staging import select_device

        with _last_word(self._link):
            select_device(self._device)
            while self._started.get():
                self._answer()


if __name__ == "__main__":
    main()
