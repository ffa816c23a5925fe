"""Writes a step's chunks into the fixed buffers that the kernels read."""

from collections.abc import Sequence

import torch

from halimede.kernels.interface import Batch
from halimede.protocol.step import Chunk


class BatchWriter:
    def __init__(
        self, tokens: int, sequences: int, max_model_len: int, block_size: int, picks: int, axes: int = 1
    ) -> None:
        def buffer(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32)

        positions = buffer(tokens)
        self.batch = batch = Batch(
            token_ids=buffer(tokens),
            positions=positions,
            rope_positions=positions[None] if axes == 1 else buffer(axes, tokens),
            slots=buffer(tokens),
            starts=buffer(sequences + 1),
            lengths=buffer(sequences),
            block_tables=buffer(sequences, -(-max_model_len // block_size)),
            picks=buffer(picks),
            block_size=block_size,
        )
        # Small writes through numpy cost a tenth of torch's.
        self._host = {name: value.numpy() for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}

    def write(self, chunks: Sequence[Chunk]) -> None:
        size, tables = self.batch.block_size, self._host["block_tables"]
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
        self._put(token_ids=tokens, positions=positions, slots=slots, starts=starts, lengths=lengths)
        self.batch.num_tokens, self.batch.num_sequences = len(tokens), len(chunks)

    def pick(self, rows: list[int]) -> None:
        self._put(picks=rows)
        self.batch.num_picks = len(rows)

    def _put(self, **columns: list[int]) -> None:
        for name, values in columns.items():
            self._host[name][: len(values)] = values
