"""Each running sequence's tokens, block table and lists for sampling, in a slot on the runner's device."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from halimede.kernels.memory import lazy_bytes
from halimede.kernels.sampling import SamplingState
from halimede.kernels.transfer import download, upload
from halimede.protocol.params import MAX_BANNED_TOKENS, MAX_LISTED_TOKENS
from halimede.protocol.step import StepPlan


class RunnerState:
    """In the host's memory. Writes go through numpy, which is quicker than torch at this size and wakes no threads."""

    device = torch.device("cpu")

    def __init__(self, slots: int, max_model_len: int, block_size: int) -> None:
        self.spare = slots  # one more, for padding: it takes writes that are not wanted, and its blocks are all 0
        self.open: set[int] = set()
        self.tokens, self.tables = self._table(max_model_len + 1), self._table(-(-max_model_len // block_size))
        lists = self._table(MAX_LISTED_TOKENS), self._table(MAX_LISTED_TOKENS).view(torch.float32)
        self.sampling = SamplingState(self.tokens, *lists, self._table(MAX_BANNED_TOKENS))

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """`tokens` and `tables`, if they are in the host's memory."""
        return self.tokens.numpy(), self.tables.numpy()

    def apply(self, plan: StepPlan) -> None:
        self.open.difference_update(plan.released)
        for slot, sampling in plan.new:
            self.open.add(slot)
            bias = sampling.params.logit_bias or {}
            for table, values in zip(self.sampling[1:], (bias, bias.values(), sampling.banned), strict=True):
                if values:
                    self._write_row(table[slot, : len(values)], list(values))
        for table, cells in ((self.tokens, plan.tokens), (self.tables, plan.blocks)):
            if cells.size:
                self._write_cells(table, cells)

    def write_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: Tensor) -> None:
        """Those of rows that failed become 0, so that a step which is already queued can embed them."""
        self.arrays[0][slots, positions] = np.maximum(tokens.numpy(), 0)

    def read_tokens(self, slots: np.ndarray, positions: np.ndarray) -> Callable[[], list[np.ndarray]]:
        """As `download` does, it waits only for the work that was queued before."""
        places = upload([slots, positions], self.device)
        return download(self.tokens[places[0], places[1]])

    def _table(self, width: int) -> Tensor:
        return lazy_bytes(4 * (self.spare + 1) * width, huge_pages=False).view(torch.int32).view(-1, width)

    def _write_row(self, row: Tensor, values: ArrayLike) -> None:
        row.numpy()[:] = values

    def _write_cells(self, table: Tensor, cells: np.ndarray) -> None:
        table.numpy()[cells[0], cells[1]] = cells[2]


class DeviceState(RunnerState):
    """Its writes queue in order with the steps."""

    def __init__(self, slots: int, max_model_len: int, block_size: int, device: torch.device) -> None:
        self.device = device
        super().__init__(slots, max_model_len, block_size)

    def write_tokens(self, slots: np.ndarray, positions: np.ndarray, tokens: Tensor) -> None:
        places = upload([slots, positions], self.device)
        self.tokens[places[0], places[1]] = tokens.clamp(min=0)

    def _table(self, width: int) -> Tensor:
        return torch.zeros(self.spare + 1, width, dtype=torch.int32, device=self.device)

    def _write_row(self, row: Tensor, values: ArrayLike) -> None:
        row.copy_(upload(values, self.device, np.float32 if row.is_floating_point() else np.int32))

    def _write_cells(self, table: Tensor, cells: np.ndarray) -> None:
        slots, places, values = upload(cells, self.device, np.int32)
        table[slots, places] = values
