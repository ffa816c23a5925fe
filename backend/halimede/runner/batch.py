"""Writes a step's chunks into the fixed buffers that the kernels read."""

from collections.abc import Sequence

import numpy as np
import torch

from halimede.kernels.interface import Batch
from halimede.kernels.transfer import upload
from halimede.protocol.step import PENDING, Chunk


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

    def write(self, chunks: Sequence[Chunk]) -> None:
        size, tables = self.batch.block_size, self._tables
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, lengths = [0], []
        for index, chunk in enumerate(chunks):
            blocks, end = chunk.blocks, chunk.start + len(chunk.tokens)
            used = -(-end // size)
            tables[index, :used] = blocks[:used]
            tokens += chunk.tokens
            positions += range(chunk.start, end)
            slots += [blocks[position // size] * size + position % size for position in range(chunk.start, end)]
            starts.append(len(tokens))
            lengths.append(end)
        for index, values in enumerate((tokens, positions, slots, starts, lengths)):
            self._columns[index, : len(values)] = values
        self.batch.num_tokens, self.batch.num_sequences = len(tokens), len(chunks)

    def pick(self, rows: Sequence[int]) -> None:
        self._logits_indices[: len(rows)] = rows
        self.batch.num_logits = len(rows)


class StagedWriter(BatchWriter):
    """For kernels that run behind the host. Their buffers are filled by copies that queue in order with the steps."""

    def __init__(self, *limits: int, device: torch.device) -> None:
        super().__init__(*limits)
        self._device = device
        self.batch, self._device_columns = _allocate(*self._limits, device)
        self.drawn = torch.empty(0), dict[int, int]()  # the last step's tokens, and where each request's is

    def write(self, chunks: Sequence[Chunk], padded_to: int = 0) -> None:
        """With `padded_to`, each token becomes a sequence of its own, and idle ones follow up to that count.

        A step's keys are all stored before any is read, so the tokens of one chunk still see each other.
        """
        if padded_to and any(len(chunk.tokens) > 1 for chunk in chunks):
            chunks = [
                Chunk(chunk.request_id, [token], position, chunk.blocks)
                for chunk in chunks
                for position, token in enumerate(chunk.tokens, chunk.start)
            ]
        super().write(chunks)
        batch, count, device = self.batch, len(chunks), self._device
        tokens, positions, slots, starts, lengths = self._columns
        if padded_to:  # an idle token stores nothing, and attends to the first slot of whichever block it finds
            idle = slice(count, padded_to)
            tokens[idle], positions[idle], slots[idle], lengths[idle] = 0, 0, -1, 1
            starts[: padded_to + 1] = np.arange(padded_to + 1)

        self._device_columns.copy_(upload(self._columns, device, np.int32))
        used = slice(count), slice(-(-int(lengths[:count].max(initial=0)) // batch.block_size))
        batch.block_tables[used] = upload(self._tables[used], device, np.int32)
        drawn, places = self.drawn
        if pending := [(starts[i], places[c.request_id]) for i, c in enumerate(chunks) if c.tokens[0] == PENDING]:
            rows, sources = upload(np.transpose(pending), device)
            batch.token_ids[rows] = drawn[sources].int()

    def pick(self, rows: Sequence[int]) -> None:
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
