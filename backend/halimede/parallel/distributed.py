"""A rank's `Communicator`: torch.distributed, with shared memory in its place between the CPU ranks of one host.

The accelerator branches (NCCL, or the vendor's library) have not run on an accelerator.
"""

from collections import deque
from datetime import timedelta
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist

from halimede.config.devices import collectives
from halimede.parallel.state import ParallelState
from halimede.parallel.symmetric import SymmetricSum

NO_TIMEOUT = timedelta(days=7)  # a slow load is no fault, and the supervisor sees a lost rank sooner than gloo does
_TO_NEXT_STAGE, _TO_SAMPLER = range(2)  # a rank's channels in shared memory


class SharedRegion(Protocol):
    """Memory that is shared with the replica's other ranks on this host."""

    ranks: list[int]

    def summing(self, stage: range, rank: int) -> tuple[int, int, int]: ...

    def all_reduce(self, rows: torch.Tensor, summing: tuple[int, int, int]) -> None: ...

    def move(self, rows: torch.Tensor, sender: int, channel: int, writing: bool) -> None: ...


class DistributedCommunicator:
    def __init__(
        self,
        parallel: ParallelState,
        store: dist.Store,
        device: torch.device,
        region: SharedRegion | None = None,
        ordered: bool = False,
        symmetric: bool = False,
    ) -> None:
        """Every rank of the replica must call this. If `ordered`, sums are in rank order on a device too.

        If `symmetric`, all of the ranks are on one host, and may try symmetric memory.
        """
        tp, self._parallel = parallel.tp_size, parallel
        self._rank = rank = parallel.pp_rank * tp + parallel.tp_rank
        stages = [range(stage * tp, (stage + 1) * tp) for stage in range(parallel.pp_size)]
        self._stage = stages[parallel.pp_rank]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=tp * parallel.pp_size, timeout=NO_TIMEOUT)

        on_cpu = device.type == "cpu"
        self._ordered = ordered or on_cpu
        backend = collectives(device)
        self._everyone = self._stage_group = None if on_cpu else dist.new_group(None, NO_TIMEOUT, backend)
        if tp > 1 and parallel.pp_size > 1:
            self._stage_group = [dist.new_group(list(ranks), NO_TIMEOUT, backend) for ranks in stages][parallel.pp_rank]

        near = region.ranks if region else []
        self._stage_region = region if tp > 1 and all(other in near for other in self._stage) else None
        self.summing = self._stage_region.summing(self._stage, rank) if self._stage_region else None
        self._to_next = region if rank + tp in near else None
        self._from_previous = region if rank - tp in near else None
        self._sending: deque[Any] = deque()
        self._symmetric = None
        if symmetric and tp > 1 and backend == "nccl" and not self._ordered:
            self._symmetric = SymmetricSum(cast(Any, self._stage_group), device, self.minimum)

    def all_reduce(self, rows: torch.Tensor) -> None:
        if self._stage_region and self.summing and rows.dtype == torch.float32:
            self._stage_region.all_reduce(rows, self.summing)
        elif self._ordered:  # a library's own all_reduce adds in an order that depends on the tensor's size
            parts = [torch.empty_like(rows) for _ in self._stage]
            dist.all_gather(parts, rows, self._stage_group)
            rows.copy_(sum(parts[1:], parts[0]))
        elif self._symmetric and self._symmetric.takes(rows):
            self._symmetric(rows)
        else:
            dist.all_reduce(rows, group=self._stage_group)

    def gather(self, part: torch.Tensor, whole: torch.Tensor | None) -> None:
        region, ranks = self._stage_region, len(self._stage)
        if whole is None:
            if region:
                region.move(part, self._rank, _TO_SAMPLER, writing=True)
            else:
                dist.send(part, self._stage[0], self._stage_group)
            return
        widths = [len(ParallelState(rank, ranks).share(whole.shape[1])) for rank in range(ranks)]
        own, *others = whole.split(widths, dim=1)
        own.copy_(part)
        for sender, columns in zip(self._stage[1:], others, strict=True):
            if region:
                region.move(columns, sender, _TO_SAMPLER, writing=False)
            else:
                received = torch.empty_like(columns, memory_format=torch.contiguous_format)
                dist.recv(received, sender, self._stage_group)
                columns.copy_(received)

    def send(self, rows: torch.Tensor) -> None:
        if self._to_next:
            self._to_next.move(rows, self._rank, _TO_NEXT_STAGE, writing=True)
            return
        # A plain send would wait for the next stage to end its step, and this one could not start its own.
        if len(self._sending) == self._parallel.pp_size:
            self._sending.popleft().wait()
        self._sending.append(dist.isend(rows.clone(), self._rank + self._parallel.tp_size, self._everyone))

    def receive(self, rows: torch.Tensor) -> None:
        if self._from_previous:
            self._from_previous.move(rows, self._rank - self._parallel.tp_size, _TO_NEXT_STAGE, writing=False)
        else:
            dist.recv(rows, self._rank - self._parallel.tp_size, self._everyone)

    def exchange(self, own: bytes) -> list[bytes]:
        parts = []
        for rank in range(dist.get_world_size()):
            dist.broadcast(size := torch.tensor([len(own)]), rank)
            part = torch.frombuffer(bytearray(own if rank == self._rank else int(size)), dtype=torch.uint8)
            dist.broadcast(part, rank)
            parts.append(part.numpy().tobytes())
        return parts

    def minimum(self, value: int) -> int:
        least = torch.tensor([int(value)])
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return int(least)
