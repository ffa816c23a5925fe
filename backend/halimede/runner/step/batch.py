"""Writes a step's chunks into the fixed buffers that the kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from halimede.kernels.batch import Batch, StepContext
from halimede.kernels.memory import lazy_tensor
from halimede.kernels.staging import upload
from halimede.protocol.cache import CacheGroup
from halimede.protocol.step import COUNT, DRAFTS, SLOT, START, Chunk, StepPlan
from halimede.runner.step.state import RunnerState


class BatchLimits(NamedTuple):
    tokens: int
    sequences: int
    groups: tuple[CacheGroup, ...]
    logit_rows: int
    rope_axes: int = 1
    token_shift: int = 0  # each position takes the token that lies so many further on


class Padding(NamedTuple):
    """Idle tokens follow the step's, up to `size`. They store nothing, and attend to one slot of block 0.

    If `flat`, each token is a sequence of its own. A step's keys are all stored before any is read, so the tokens of
    one chunk still see each other.
    """

    size: int
    flat: bool


class _Columns(NamedTuple):
    """A batch's small buffers, as arrays or as tensors. They are the rows of one, so that one copy fills them."""

    token_ids: Any
    positions: Any
    starts: Any
    lengths: Any
    drafts: Any


class _Lookups(NamedTuple):
    """What a device needs to fill the rest of a batch from the slots."""

    token_slots: Any
    pages: Any  # of each token, like its offset in that page
    offsets: Any
    sequence_slots: Any


_COLUMNS = len(_Columns._fields)


class BatchWriter:
    """For kernels that read the host's memory, and end a step before the next is written."""

    def __init__(self, limits: BatchLimits) -> None:
        self.limits = limits
        self.batch, columns = _allocate(limits, torch.device("cpu"))
        # Small writes through numpy cost a tenth of torch's.
        self._arrays, self._logits_indices = _Columns(*columns[:_COLUMNS].numpy()), self.batch.logits_indices.numpy()
        self._tables = [table.numpy() for table in self.batch.block_tables]
        self._slots = [slots.numpy() for slots in self.batch.slots]

    def write(self, plan: StepPlan, state: RunnerState, padding: Padding | None = None) -> StepContext:
        chunks, (tokens, tables), own = plan.chunks, state.arrays, self._arrays
        (slots, positions), count, shift = plan.token_rows(), len(plan), self.limits.token_shift
        own.token_ids[: len(slots)] = tokens[slots, positions + shift if shift else positions]
        own.positions[: len(slots)] = positions
        _write_sequences(own, chunks)
        for index, group in enumerate(self.batch.groups):
            pages, offsets = np.divmod(positions, group.span)
            used = pages.max() + 1
            self._tables[index][:count, :, :used] = tables[index][chunks[SLOT], :, :used]
            if not group.recurrent:
                self._slots[index][:, : len(slots)] = tables[index][slots, :, pages].T * group.span + offsets
        return StepContext(len(slots), count)

    def write_chunks(self, chunks: Sequence[Chunk]) -> StepContext:
        """For a step that is written by hand, outside a runner. The chunks' request ids must differ."""
        plan = StepPlan.of(chunks)
        state = RunnerState(plan.chunks[SLOT].max() + 1, self.batch.groups)
        state.apply(plan)
        return self.write(plan, state)

    def write_adapters(self, plan: StepPlan, state: RunnerState) -> None:
        slots = state.adapters[plan.chunks[SLOT]].repeat(plan.chunks[COUNT])
        self.batch.adapters.numpy()[: len(slots)] = slots

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self._logits_indices[: len(rows)] = rows


class StagedWriter(BatchWriter):
    """For kernels that run behind the host. The device fills their buffers from the state, in order with the steps."""

    def __init__(self, limits: BatchLimits, device: torch.device) -> None:
        self.limits, self._device = limits, device
        self.batch, self._columns = _allocate(limits, device)

    def write(self, plan: StepPlan, state: RunnerState, padding: Padding | None = None) -> StepContext:
        batch, (slots, positions), (size, flat) = self.batch, plan.token_rows(), padding or Padding(0, False)
        live, count = len(slots), size if flat else len(plan)
        rows = max(size, live, count + 1)
        host = np.zeros((_COLUMNS + len(_Lookups._fields), rows), np.int32)
        own, lookups = _Columns(*host[:_COLUMNS]), _Lookups(*host[_COLUMNS:])
        lookups.token_slots[:], lookups.offsets[:] = state.spare, -1
        lookups.token_slots[:live], own.positions[:live] = slots, positions
        lookups.pages[:live], lookups.offsets[:live] = np.divmod(positions, batch.block_size)
        if flat:
            own.starts[:], own.lengths[:] = np.arange(rows), own.positions + 1
            lookups.sequence_slots[:] = lookups.token_slots
        else:
            _write_sequences(own, plan.chunks)
            lookups.sequence_slots[:count] = plan.chunks[SLOT]

        given = upload(host, state.device, np.int32)
        own, lookups = _Columns(*given[:_COLUMNS]), _Lookups(*given[_COLUMNS:])
        if state.unconfirmed:
            own.positions.sub_(state.shifts[lookups.token_slots])
            own.lengths[:count].sub_(state.shifts[lookups.sequence_slots[:count]])
            lookups.pages.copy_(own.positions // batch.block_size)
            lookups.offsets[:live] = own.positions[:live] % batch.block_size
        for index, group in enumerate(batch.groups):
            source, used = state.pages[index], positions.max() // group.span + 1
            batch.block_tables[index][:count, :, :used] = source[:, :, :used][lookups.sequence_slots[:count]]
            if not group.recurrent:
                kept = min(rows, batch.max_tokens)
                blocks = source[lookups.token_slots[:kept], :, lookups.pages[:kept]].T
                batch.slots[index][:, :kept] = lookups.offsets[:kept].add(blocks, alpha=group.span)
        own.token_ids.copy_(state.tokens[:, self.limits.token_shift :][lookups.token_slots, own.positions])
        self._columns[:_COLUMNS, :rows] = given[:_COLUMNS]
        return StepContext(live, live if flat else count)

    def write_adapters(self, plan: StepPlan, state: RunnerState) -> None:
        slots = state.adapters[plan.chunks[SLOT]].repeat(plan.chunks[COUNT])
        self.batch.adapters.fill_(-1)[: len(slots)] = upload(slots, self._device, np.int32)

    def write_idle(self, sequences: int) -> None:
        """Nothing but idle tokens, to capture graphs with."""
        self._columns[:_COLUMNS], self._columns[_COLUMNS:] = 0, -1
        self.batch.lengths.fill_(1)
        for table in self.batch.block_tables:
            table.zero_()
        torch.arange(sequences + 1, out=self.batch.starts[: sequences + 1])

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self.batch.logits_indices[: len(rows)] = upload(rows, self._device, np.int32)


def _write_sequences(own: _Columns, chunks: np.ndarray) -> None:
    count = chunks.shape[1]
    own.starts[1 : count + 1] = chunks[COUNT].cumsum()
    own.lengths[:count], own.drafts[:count] = chunks[START] + chunks[COUNT], chunks[DRAFTS]


def _allocate(limits: BatchLimits, device: torch.device) -> tuple[Batch, torch.Tensor]:
    """A batch, and the one tensor that holds its columns and then its slots, each aligned to 64 bytes."""

    def buffer(*shape: int) -> torch.Tensor:
        if device.type == "cpu":  # the tables of a long context are mostly never touched
            return lazy_tensor(shape, torch.int32)
        return torch.zeros(shape, dtype=torch.int32, device=device)

    tokens, sequences, groups = limits.tokens, limits.sequences, limits.groups
    widths = [0 if group.recurrent else group.width for group in groups]
    whole = buffer(_COLUMNS + sum(widths), max(tokens, sequences) // 16 * 16 + 16)
    columns = _Columns(*whole[:_COLUMNS])
    batch = Batch(
        token_ids=columns.token_ids[:tokens],
        positions=columns.positions[:tokens],
        rope_positions=columns.positions[None, :tokens] if limits.rope_axes == 1 else buffer(limits.rope_axes, tokens),
        adapters=buffer(tokens),
        starts=columns.starts[: sequences + 1],
        lengths=columns.lengths[:sequences],
        drafts=columns.drafts[:sequences],
        groups=groups,
        slots=list(whole[_COLUMNS:, :tokens].split(widths)),
        block_tables=[buffer(sequences, group.width, group.pages) for group in groups],
        logits_indices=buffer(limits.logit_rows),
        block_size=groups[0].span,
    )
    return batch, whole
