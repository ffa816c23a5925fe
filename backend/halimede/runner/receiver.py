"""Takes a trainer's broadcasts on one rank, on a thread beside the steps."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from halimede.kernels.staging import select_device
from halimede.models.weights.writing import PartWriter
from halimede.parallel.state import ParallelState
from halimede.parallel.trainer_group import TIMEOUT, TrainerGroup
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import JobDone, JoinTrainer, ReceiveTensors, answer


class WeightReceiver:
    def __init__(self, parallel: ParallelState, device: torch.device) -> None:
        self._number, self._device = parallel.pp_rank * parallel.tp_size + parallel.tp_rank, device
        self._thread = ThreadPoolExecutor(1, "halimede-weights", select_device, (device,))
        self._group: TrainerGroup | None = None

    def join(self, job: JoinTrainer, done: JobDone[int]) -> None:
        self._thread.submit(answer, partial(self._join, job), done)

    def receive(self, job: ReceiveTensors, done: JobDone[int]) -> None:
        self._thread.submit(answer, partial(self._receive, job), done)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._group = None

    def _join(self, job: JoinTrainer) -> int:
        self._group = None
        if job.backend == "nccl" and self._device.type != "cuda":
            raise LoadError(f"nccl needs CUDA, and the model is on {self._device.type}; use gloo")
        device = self._device if job.backend == "nccl" else torch.device("cpu")
        store, rank = dist.TCPStore(job.address, job.port, timeout=TIMEOUT), job.first_rank + self._number
        self._group = TrainerGroup(store, job.address, rank, job.world_size, device)
        return rank

    def _receive(self, job: ReceiveTensors) -> int:
        group, self._group = self._group, None  # after a failure, its ranks are no longer at the same tensor
        if group is None:
            raise LoadError("no trainer has been joined; call init_weight_transfer_engine")

        def arriving() -> Iterator[tuple[str, torch.Tensor]]:
            for name, dtype, shape in job.tensors:
                group.broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype), device=group.device))
                yield name, tensor

        if job.folder and self._number == 0:
            PartWriter(Path(job.folder), Path(job.spare) if job.spare else None).write(arriving())
        else:
            for _ in arriving():
                pass
        self._group = group
        return len(job.tensors)
