"""Each running sequence's tokens, block tables and lists for sampling, in a slot on the runner's device."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from halimede.kernels.memory import lazy_tensor
from halimede.kernels.sampling import SamplingState
from halimede.kernels.staging import download, upload
from halimede.protocol.cache import CacheGroup, first_columns
from halimede.protocol.params import MAX_BANNED_TOKENS, MAX_LISTED_TOKENS
from halimede.protocol.step import SLOT, StepPlan


class RunnerState:
    """In the host's memory. Writes go through numpy, which is quicker than torch at this size and wakes no threads."""

    device = torch.device("cpu")

    def __init__(self, slots: int, groups: tuple[CacheGroup, ...]) -> None:
        self.spare = slots  # one more, for padding: it takes writes that are not wanted, and its blocks are all 0
        self.open: set[int] = set()
        self.adapters = np.full(slots + 1, -1, np.int32)  # on the host
        # By slot: the wrong ones of the runner's last drafts, and how far this step's positions lie before the plan's.
        self.rejected, self.shifts = torch.zeros(2, slots + 1, dtype=torch.int32, device=self.device)
        self.unconfirmed = 0  # no shift is larger. If it is 0, they are not to be read
        columns = first_columns(groups)
        self.tokens, self.tables = self._table(groups[0].span * groups[0].pages + 1), self._table(columns[-1])
        parts = zip(groups, pairwise(columns), strict=True)
        self.pages = [self.tables[:, first:end].unflatten(1, (group.width, -1)) for group, (first, end) in parts]
        self.sampling = SamplingState(
            tokens=self.tokens,
            bias_ids=self._table(MAX_LISTED_TOKENS),
            biases=self._table(MAX_LISTED_TOKENS).view(torch.float32),
            banned=self._table(MAX_BANNED_TOKENS),
        )

    @cached_property
    def arrays(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """`tokens` and `pages`, if they are in the host's memory."""
        return self.tokens.numpy(), [pages.numpy() for pages in self.pages]

    def apply(self, plan: StepPlan) -> None:
        self.open.difference_update(plan.released)
        for slot, sampling in plan.new:
            self.open.add(slot)
            self.adapters[slot] = sampling.adapter
            if bias := sampling.params.logit_bias:
                self._write_row(self.sampling.bias_ids[slot, : len(bias)], list(bias))
                self._write_row(self.sampling.biases[slot, : len(bias)], list(bias.values()))
            if sampling.banned:
                self._write_row(self.sampling.banned[slot, : len(sampling.banned)], list(sampling.banned))
        for table, cells in ((self.tokens, plan.tokens), (self.tables, plan.blocks)):
            if cells.size:
                self._write_cells(table, cells)
        self.unconfirmed = 0 if plan.unconfirmed is None else int(plan.unconfirmed.max())
        if plan.unconfirmed is not None:
            behind = upload(plan.chunks[SLOT, plan.unconfirmed > 0], self.device)
            self.shifts.zero_()[behind] = self.rejected[behind]

    def places(self, slots: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """A plan's slots and positions on the device, with the positions put right."""
        owners, planned = upload([slots, positions], self.device)
        return owners, planned - self.shifts[owners] if self.unconfirmed else planned

    def write_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: Tensor) -> None:
        """Those of rows that failed become 0, so that a step which is already queued can embed them."""
        self.arrays[0][slots, positions] = np.maximum(tokens.numpy(), 0)

    def read_tokens(self, slots: np.ndarray, positions: np.ndarray) -> Callable[[], list[np.ndarray]]:
        """As `download` does, it waits only for the work that was queued before."""
        return download(self.tokens[self.places(slots, positions)])

    def _table(self, width: int) -> Tensor:
        return lazy_tensor((self.spare + 1, width), torch.int32)

    def _write_row(self, row: Tensor, values: ArrayLike) -> None:
        row.numpy()[:] = values

    def _write_cells(self, table: Tensor, cells: np.ndarray) -> None:
        slots, places, values = cells
        table.numpy()[slots, places] = values


class DeviceState(RunnerState):
    """Its writes queue in order with the steps."""

    def __init__(self, slots: int, groups: tuple[CacheGroup, ...], device: torch.device) -> None:
        self.device = device
        super().__init__(slots, groups)

    def write_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: Tensor) -> None:
        self.tokens[self.places(slots, positions)] = tokens.clamp(min=0)

    def _table(self, width: int) -> Tensor:
        return torch.zeros(self.spare + 1, width, dtype=torch.int32, device=self.device)

    def _write_row(self, row: Tensor, values: ArrayLike) -> None:
        row.copy_(upload(values, self.device, np.float32 if row.is_floating_point() else np.int32))

    def _write_cells(self, table: Tensor, cells: np.ndarray) -> None:
        slots, places, values = upload(cells, self.device, np.int32)
        table[slots, places] = values
