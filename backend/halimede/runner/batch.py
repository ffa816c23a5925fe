"""Writes a step's chunks into the fixed buffers that the kernels read."""

from collections.abc import Sequence

import numpy as np
import torch

from halimede.kernels.interface import Batch
from halimede.kernels.transfer import upload
from halimede.protocol.step import COUNT, SLOT, START, Chunk, StepPlan
from halimede.runner.state import RunnerState


class BatchWriter:
    """For kernels that read the host's memory, and end a step before the next is written."""

    def __init__(
        self, tokens: int, sequences: int, max_model_len: int, block_size: int, logit_rows: int, axes: int = 1
    ) -> None:
        self._limits = tokens, sequences, -(-max_model_len // block_size), block_size, logit_rows, axes
        self.batch, columns = _allocate(*self._limits, torch.device("cpu"))
        # Small writes through numpy cost a tenth of torch's.
        self._columns, self._tables = columns.numpy(), self.batch.block_tables.numpy()
        self._logits_indices = self.batch.logits_indices.numpy()

    def write(self, plan: StepPlan, state: RunnerState) -> None:
        batch, chunks, (tokens, tables) = self.batch, plan.chunks, state.arrays
        (slots, positions), size, count = plan.token_rows(), batch.block_size, len(plan)
        token_ids, own_positions, cache_slots = self._columns[:3, : len(slots)]
        places, offsets = np.divmod(positions, size)
        token_ids[:], own_positions[:] = tokens[slots, positions], positions
        cache_slots[:] = tables[slots, places] * size + offsets
        self._columns[3, 1 : count + 1], self._columns[4, :count] = (
            chunks[COUNT].cumsum(),
            chunks[START] + chunks[COUNT],
        )
        used = places.max() + 1
        self._tables[:count, :used] = tables[chunks[SLOT], :used]
        batch.num_tokens, batch.num_sequences = len(slots), count

    def write_chunks(self, chunks: Sequence[Chunk]) -> None:
        """For a step that is written by hand, outside a runner. The chunks' request ids must differ."""
        size, plan = self.batch.block_size, StepPlan.of(chunks)
        state = RunnerState(plan.chunks[SLOT].max() + 1, self._tables.shape[1] * size, size)
        state.apply(plan)
        self.write(plan, state)

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self._logits_indices[: len(rows)] = rows
        self.batch.num_logits = len(rows)


class StagedWriter(BatchWriter):
    """For kernels that run behind the host. The device fills their buffers from the state, in order with the steps."""

    def __init__(self, *limits: int, device: torch.device) -> None:
        super().__init__(*limits)
        self._device = device
        self.batch, self._device_columns = _allocate(*self._limits, device)

    def write(self, plan: StepPlan, state: RunnerState, padded_to: int = 0, flat: bool = False) -> None:
        """Idle tokens follow up to `padded_to`. They store nothing, and attend to one slot of block 0.

        With `flat`, each token is a sequence of its own. A step's keys are all stored before any is read, so the tokens
        of one chunk still see each other.
        """
        batch, chunks, (slots, positions) = self.batch, plan.chunks, plan.token_rows()
        live, count = len(slots), padded_to if flat else len(plan)
        rows = max(padded_to, live)
        host = np.zeros((7, max(rows, count + 1)), np.int32)
        owners, places, own_positions, offsets, starts, lengths, holders = host
        owners[:], offsets[:] = state.spare, -1
        owners[:live], own_positions[:live] = slots, positions
        places[:live], offsets[:live] = np.divmod(positions, batch.block_size)
        if flat:
            starts[:], lengths[:], holders[:] = np.arange(len(starts)), own_positions + 1, owners
        else:
            starts[1 : count + 1], lengths[:count] = chunks[COUNT].cumsum(), chunks[START] + chunks[COUNT]
            holders[:count] = chunks[SLOT]

        given, used = upload(host, state.device, np.int32), places.max() + 1
        given[3].add_(state.tables[given[0], given[1]], alpha=batch.block_size)
        given[1] = state.tokens[given[0], given[2]]
        self._device_columns[:, : host.shape[1]] = given[1:6]
        batch.block_tables[:count, :used] = state.tables[:, :used][given[6, :count]]
        batch.num_tokens, batch.num_sequences = live, live if flat else count

    def write_idle(self, sequences: int) -> None:
        """Nothing but idle tokens, to capture graphs with."""
        batch = self.batch
        for buffer, value in (self._device_columns, 0), (batch.block_tables, 0), (batch.slots, -1), (batch.lengths, 1):
            buffer.fill_(value)
        torch.arange(sequences + 1, out=batch.starts[: sequences + 1])

    def pick(self, rows: Sequence[int] | np.ndarray) -> None:
        self.batch.logits_indices[: len(rows)] = upload(rows, self._device, np.int32)
        self.batch.num_logits = len(rows)


def _allocate(
    tokens: int, sequences: int, blocks: int, block_size: int, logit_rows: int, axes: int, device: torch.device
) -> tuple[Batch, torch.Tensor]:
    """A batch, and the one tensor that holds its five small columns, each aligned to 64 bytes."""

    def buffer(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    columns = buffer(5, max(tokens, sequences) // 16 * 16 + 16)
    token_ids, positions, slots = columns[:3, :tokens]
    rope_positions = positions[None] if axes == 1 else buffer(axes, tokens)
    per_sequence = columns[3, : sequences + 1], columns[4, :sequences], buffer(sequences, blocks)
    return Batch(token_ids, positions, rope_positions, slots, *per_sequence, buffer(logit_rows), block_size), columns
