"""Writes a step's chunks into the fixed buffers that the kernels read."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from halimede.kernels.interface import Batch
from halimede.kernels.memory import lazy_bytes
from halimede.kernels.transfer import upload
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import COUNT, DRAFTS, SLOT, START, Chunk, StepPlan
from halimede.runner.state import RunnerState

_TOKEN_IDS, _POSITIONS, _STARTS, _LENGTHS, _DRAFTS, _SLOTS = range(6)  # the rows of a batch's columns; then more slots


class BatchWriter:
    """For kernels that read the host's memory, and end a step before the next is written."""

    def __init__(
        self, tokens: int, sequences: int, groups: tuple[CacheGroup, ...], logit_rows: int, axes: int = 1
    ) -> None:
        self._limits = tokens, sequences, groups, logit_rows, axes
        self.batch, columns = _allocate(*self._limits, torch.device("cpu"))
        # Small writes through numpy cost a tenth of torch's.
        self._columns, self._logits_indices = columns.numpy(), self.batch.logits_indices.numpy()
        self._tables = [table.numpy() for table in self.batch.block_tables]
        self._slots = [slots.numpy() for slots in self.batch.slots]

    def write(self, plan: StepPlan, state: RunnerState) -> None:
        batch, chunks, (tokens, tables) = self.batch, plan.chunks, state.arrays
        (slots, positions), count, columns = plan.token_rows(), len(plan), self._columns
        columns[_TOKEN_IDS, : len(slots)], columns[_POSITIONS, : len(slots)] = tokens[slots, positions], positions
        columns[_STARTS, 1 : count + 1] = chunks[COUNT].cumsum()
        columns[_LENGTHS, :count], columns[_DRAFTS, :count] = chunks[START] + chunks[COUNT], chunks[DRAFTS]
        for index, group in enumerate(batch.groups):
            places, offsets = np.divmod(positions, group.span)
            used = places.max() + 1
            self._tables[index][:count, :, :used] = tables[index][chunks[SLOT], :, :used]
            if not group.recurrent:
                self._slots[index][:, : len(slots)] = tables[index][slots, :, places].T * group.span + offsets
        batch.num_tokens, batch.num_sequences = len(slots), count

    def write_chunks(self, chunks: Sequence[Chunk]) -> None:
        """For a step that is written by hand, outside a runner. The chunks' request ids must differ."""
        plan = StepPlan.of(chunks)
        state = RunnerState(plan.chunks[SLOT].max() + 1, self.batch.groups)
        state.apply(plan)
        self.write(plan, state)

    def write_adapters(self, plan: StepPlan, state: RunnerState) -> None:
        slots = state.adapters[plan.chunks[SLOT]].repeat(plan.chunks[COUNT])
        self.batch.adapters.numpy()[: len(slots)] = slots

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self._logits_indices[: len(rows)] = rows
        self.batch.num_logits = len(rows)


class StagedWriter(BatchWriter):
    """For kernels that run behind the host. The device fills their buffers from the state, in order with the steps."""

    def __init__(
        self,
        tokens: int,
        sequences: int,
        groups: tuple[CacheGroup, ...],
        logit_rows: int,
        axes: int = 1,
        *,
        device: torch.device,
    ) -> None:
        super().__init__(tokens, sequences, groups, logit_rows, axes)
        self._device = device
        self.batch, self._device_columns = _allocate(*self._limits, device)

    def write(self, plan: StepPlan, state: RunnerState, padded_to: int = 0, flat: bool = False) -> None:
        """Idle tokens follow up to `padded_to`. They store nothing, and attend to one slot of block 0.

        With `flat`, each token is a sequence of its own. A step's keys are all stored before any is read, so the tokens
        of one chunk still see each other.
        """
        batch, chunks, (slots, positions) = self.batch, plan.chunks, plan.token_rows()
        live, count = len(slots), padded_to if flat else len(plan)
        host = np.zeros((8, max(padded_to, live, count + 1)), np.int32)
        owners, own_positions, starts, lengths, drafts, offsets, places, holders = host
        owners[:], offsets[:] = state.spare, -1
        owners[:live], own_positions[:live] = slots, positions
        places[:live], offsets[:live] = np.divmod(positions, batch.block_size)
        if flat:
            starts[:], lengths[:], holders[:] = np.arange(len(starts)), own_positions + 1, owners
        else:
            starts[1 : count + 1], lengths[:count] = chunks[COUNT].cumsum(), chunks[START] + chunks[COUNT]
            holders[:count], drafts[:count] = chunks[SLOT], chunks[DRAFTS]

        given, rows, lane = upload(host, state.device, np.int32), host.shape[1], _SLOTS
        for group, source, table in zip(batch.groups, state.pages, batch.block_tables, strict=False):
            used = positions.max() // group.span + 1
            table[:count, :, :used] = source[:, :, :used][given[7, :count]]
            if not group.recurrent:
                blocks, lane = source[given[0], :, given[6]].T, lane + group.width
                self._device_columns[lane - group.width : lane, :rows] = given[5].add(blocks, alpha=group.span)
        given[_TOKEN_IDS] = state.tokens[given[0], given[_POSITIONS]]
        self._device_columns[:_SLOTS, :rows] = given[:_SLOTS]
        batch.num_tokens, batch.num_sequences = live, live if flat else count

    def write_adapters(self, plan: StepPlan, state: RunnerState) -> None:
        slots = state.adapters[plan.chunks[SLOT]].repeat(plan.chunks[COUNT])
        self.batch.adapters.fill_(-1)[: len(slots)] = upload(slots, self._device, np.int32)

    def write_idle(self, sequences: int) -> None:
        """Nothing but idle tokens, to capture graphs with."""
        columns = self._device_columns
        columns[:_SLOTS], columns[_SLOTS:], columns[_LENGTHS] = 0, -1, 1
        for table in self.batch.block_tables:
            table.zero_()
        torch.arange(sequences + 1, out=self.batch.starts[: sequences + 1])

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self.batch.logits_indices[: len(rows)] = upload(rows, self._device, np.int32)
        self.batch.num_logits = len(rows)


def _allocate(
    tokens: int, sequences: int, groups: tuple[CacheGroup, ...], logit_rows: int, axes: int, device: torch.device
) -> tuple[Batch, torch.Tensor]:
    """A batch, and the one tensor that holds its small columns, each aligned to 64 bytes."""

    def buffer(*shape: int) -> torch.Tensor:
        if device.type == "cpu":  # the tables of a long context are mostly never touched
            return lazy_bytes(4 * math.prod(shape), huge_pages=False).view(torch.int32).view(shape)
        return torch.zeros(shape, dtype=torch.int32, device=device)

    lanes = [0 if group.recurrent else group.width for group in groups]
    columns = buffer(_SLOTS + sum(lanes), max(tokens, sequences) // 16 * 16 + 16)
    positions = columns[_POSITIONS, :tokens]
    batch = Batch(
        token_ids=columns[_TOKEN_IDS, :tokens],
        positions=positions,
        rope_positions=positions[None] if axes == 1 else buffer(axes, tokens),
        ahead=buffer(tokens),
        adapters=buffer(tokens),
        starts=columns[_STARTS, : sequences + 1],
        lengths=columns[_LENGTHS, :sequences],
        drafts=columns[_DRAFTS, :sequences],
        groups=groups,
        slots=list(columns[_SLOTS:, :tokens].split(lanes)),
        block_tables=[buffer(sequences, group.width, group.pages) for group in groups],
        logits_indices=buffer(logit_rows),
        block_size=groups[0].span,
    )
    return batch, columns
