"""Gives a loaded model its kernels. Of the ranks that have the same kind of card, the first chooses for all."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import msgspec
import torch
from filelock import FileLock
from loguru import logger

from halimede.config.engine import EngineConfig
from halimede.config.host import cpu_count
from halimede.kernels.gpu.backend import GpuKernels
from halimede.kernels.gpu.choice import KernelChoice
from halimede.kernels.gpu.selector import Selector
from halimede.protocol.errors import LoadError
from halimede.runner.model import Model
from halimede.runner.tuning.needs import Need, find_needs
from halimede.runner.tuning.process import TuningProcess
from halimede.runner.tuning.record import TuningRecord, describe, record_path
from halimede.runner.tuning.search import Search

FIRST_START_SECONDS = 60
_PATIENCE, _INTERPRETER_PATIENCE = 30, 600
_MOST_WORKERS, _WORKER_BYTES = 6, 4 << 30


def tune(config: EngineConfig, model: Model, draft: Model | None) -> None:
    """Every rank must call it."""
    if model.kernels.device.type == "cpu" and config.tuning_seconds is None:
        return  # the interpreter's times mean nothing
    deadline = time.monotonic() + (FIRST_START_SECONDS if config.tuning_seconds is None else config.tuning_seconds)
    communicator = model.rank.communicator
    _tune(config, model, deadline, communicator.exchange if communicator else _alone)
    if draft:  # which only some ranks have. They share its choice through the file
        _tune(config, draft, deadline, _alone)


def _alone(own: bytes) -> list[bytes]:
    return [own]


def _tune(config: EngineConfig, model: Model, deadline: float, exchange: Callable[[bytes], list[bytes]]) -> None:
    kernels = model.kernels
    assert isinstance(kernels, GpuKernels)
    about = describe(kernels.card)
    given = exchange(msgspec.msgpack.encode((about, find_needs(model, kernels))))
    ranks = [msgspec.msgpack.decode(each, type=tuple[str, list[Need]]) for each in given]
    alike, parallel = [rank for rank, (card, _) in enumerate(ranks) if card == about], model.rank.parallel
    choice = KernelChoice()
    if len(ranks) == 1 or alike[0] == parallel.pp_rank * parallel.tp_size + parallel.tp_rank:
        needs = _merged([need for rank in alike for need in ranks[rank][1]])
        command = worker_command(config.device, kernels.device)
        # Replicas search one after another, and under batch_invariant a later one must not change the choice.
        further = bool(config.tuning_seconds) and not (config.batch_invariant and config.data_parallel_size > 1)
        choice = choose_kernels(kernels.selector, needs, command, deadline, further, count_workers(kernels.device))
    choice = msgspec.msgpack.decode(exchange(msgspec.msgpack.encode(choice))[alike[0]], type=KernelChoice)
    kernels.selector = kernels.selector.choosing(choice)


def choose_kernels(
    selector: Selector,
    needs: Sequence[Need],
    command: Sequence[str],
    deadline: float,
    further: bool,
    workers: int = 1,
    patience: float | None = None,
) -> KernelChoice:
    """Unless it is to search `further`, it leaves alone the cases whose chosen candidates have been checked."""
    card, patience = selector.card, patience or (_INTERPRETER_PATIENCE if selector.card.interpreted else _PATIENCE)
    with ExitStack() as held:
        keeps = time.monotonic() < deadline and _lock(held, selector, deadline)
        record = TuningRecord.read(card)
        search = Search(selector, needs, record.outcomes)

        def is_open(need: Need) -> bool:
            if need.case.invariant:  # a choice that is not kept, or that a later start changes, would change the bits
                return keeps and (further or str(need.case) not in record.chosen)
            return further or not search.settled(need)

        if (wanted := list(filter(is_open, needs))) and time.monotonic() < deadline:
            logger.info("Choosing kernels for {}, for at most {:.0f} s", card.name, deadline - time.monotonic())
            try:
                processes = [held.enter_context(closing(TuningProcess(command, patience))) for _ in range(workers)]
                search.run(wanted, processes, deadline)
            except OSError as error:
                logger.warning("Could not try the kernels, so the likeliest are used: {}", error)
            if unsettled := sum(not search.settled(need) for need in needs):
                logger.warning(
                    "{} of {} operations have kernels that are unchecked; run `halimede tune`", unsettled, len(needs)
                )
        names = {str(need.case): {str(size): name for size, name in search.choice(need).items()} for need in needs}
        if keeps and wanted:
            record.chosen |= names
            try:
                record.write(card)
            except OSError as error:
                logger.warning("The choice of kernels cannot be kept: {}", error)
    _refuse_wrong(search, needs)
    return KernelChoice(names)


def _lock(held: ExitStack, selector: Selector, deadline: float) -> bool:
    """Another replica that began a little later may keep it a little past this one's deadline."""
    path = record_path(selector.card).with_suffix(".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(path, timeout=deadline - time.monotonic() + FIRST_START_SECONDS))
    except OSError as error:  # a timeout is one too
        logger.warning("A new choice of kernels cannot be kept: {}", error)
        return False
    return True


def _refuse_wrong(search: Search, needs: Sequence[Need]) -> None:
    for need in needs:
        for size, name in search.choice(need).items():
            if (outcome := search.outcome(need, size, name)).wrong:
                cause = f"no gpu kernel is right for {need.case} ({name}: {outcome.fault})"
                raise LoadError(f"kernels: {cause}; set kernels to reference")


def _merged(needs: Sequence[Need]) -> list[Need]:
    return list({need.case: need for need in sorted(needs, key=lambda need: need.rows)}.values())


def worker_command(setting: str, device: torch.device) -> list[str]:
    return [sys.executable, "-m", "halimede.runner.tuning.worker", setting, str(device.index or 0)]


def count_workers(device: torch.device) -> int:
    """Each takes a core to compile, and a context and a layer's inputs of the device's memory."""
    if device.type == "cpu":
        return 1
    free, _ = torch.get_device_module(device).mem_get_info(device.index)
    return max(min(cpu_count() // 2, free // _WORKER_BYTES, _MOST_WORKERS), 1)
