"""The running sequences' counts, as arrays by slot, so that a step's usual work is a few operations on all of them.

There are no prefill and decode phases: a sequence has tokens, and counts of those scheduled and computed. The runner
has a slot of the same number for each, and `describe` tells it what it lacks.
"""

import time
from collections import deque
from itertools import compress
from operator import attrgetter

import numpy as np

from halimede.engine.sequence import Sequence
from halimede.protocol.step import NO_CELLS, SLOT, StepPlan

_END_MASK = (1 << 14) - 1
_TOKENS, _PENDING, _LISTENING = map(attrgetter, ("tokens", "outbox.pending", "outbox.listening"))


class Slots:
    def __init__(self, count: int) -> None:
        self.seqs = np.empty(count, object)
        (
            self.scheduled,  # tokens given to the executor
            self.computed,  # tokens whose results came back
            self.length,
            self.prompt_length,
            self.limit,
            self.room,  # tokens that its pages hold
            self.sent,  # tokens that the runner has
            self._sent_room,  # 0 until the runner has heard of the sequence
            self.tenancy,  # changes when a sequence leaves, which tells a late result from its successor's
        ) = np.zeros((9, count), np.int32)
        self.output_at = np.zeros(count)  # 0 before the first
        self.constrained = np.zeros(count, bool)
        self.bare = np.zeros(count, bool)  # its next output may be a bare id
        self.open = 0  # in the runner, once it has had every plan so far
        self.released: list[int] = []  # since the last plan
        self._free = list(reversed(range(count)))
        self._ends = np.zeros(_END_MASK + 1, np.int32)  # by a token's low bits: the sequences that it may end
        self._ends[-2:] = 1  # the negative tokens of rows that failed

    def assign(self, seq: Sequence, computed: int, room: int) -> None:
        """For a sequence that has its pages."""
        seq.slot = slot = self._free.pop()
        self.seqs[slot], self.scheduled[slot], self.computed[slot] = seq, computed, computed
        self.length[slot], self.prompt_length[slot], self.limit[slot] = len(seq.tokens), seq.prompt_length, seq.limit
        self.room[slot], self.constrained[slot] = room, seq.constraint is not None
        self.output_at[slot] = 0
        for token in seq.ends:
            self._ends[token & _END_MASK] += 1

    def gaps(self, slots: np.ndarray) -> np.ndarray:
        """These have an output now. Gives the seconds since each one's last, where it had one."""
        before, now = self.output_at[slots], time.monotonic()
        self.output_at[slots] = now
        return now - before[before > 0]

    def release(self, seq: Sequence) -> None:
        slot, seq.slot = seq.slot, -1
        if self._sent_room[slot]:
            self.released.append(slot)
        self.seqs[slot], self.room[slot], self.sent[slot], self._sent_room[slot], self.bare[slot] = None, 0, 0, 0, False
        self.tenancy[slot] += 1
        self._free.append(slot)
        for token in seq.ends:
            self._ends[token & _END_MASK] -= 1

    def describe(self, plan: StepPlan, drafts: dict[Sequence, list[int]]) -> None:
        """Add to a plan all that the runner does not yet have of the sequences in it."""
        slots = plan.chunks[SLOT]
        tokens: list[np.ndarray] = [_cells(seq.slot, len(seq.tokens), guess) for seq, guess in drafts.items()]
        blocks: list[int] = []
        owners: list[int] = []
        plan.released, self.released = self.released, []
        if len(grown := slots[self._sent_room[slots] < self.room[slots]]):
            for seq, had in zip(self.seqs[grown].tolist(), self._sent_room[grown].tolist(), strict=True):
                if not had:
                    plan.new.append((seq.slot, seq.sampling))
                owners += [seq.slot] * (len(seq.unsent) // 2)
                blocks += seq.unsent
                seq.unsent = []
            self._sent_room[grown] = self.room[grown]
            plan.blocks = np.array([owners, blocks[::2], blocks[1::2]], np.int32)
        if len(behind := slots[self.sent[slots] < self.length[slots]]):
            by_one = self.sent[behind] == self.length[behind] - 1  # as every decode is, in a pipeline
            last = [seq.tokens[-1] for seq in self.seqs[behind[by_one]]]
            tokens.append(np.array([behind[by_one], self.sent[behind[by_one]], last], np.int32))
            for seq, had in zip(self.seqs[behind[~by_one]], self.sent[behind[~by_one]], strict=True):
                tokens.append(_cells(seq.slot, had, seq.tokens[had:]))
            self.sent[behind] = self.length[behind]
        plan.tokens = np.concatenate(tokens, axis=1) if tokens else NO_CELLS
        self.open += len(plan.new) - len(plan.released)

    def may_end(self, tokens: np.ndarray) -> np.ndarray:
        """False only for tokens that end no running sequence."""
        return self._ends[tokens & _END_MASK] > 0

    def append(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Give each of these sequences its next token, as a bare id. The loops run in C."""
        seqs, ids = self.seqs[slots].tolist(), tokens.tolist()
        deque(map(list.append, map(_TOKENS, seqs), ids), 0)
        deque(map(list.append, map(_PENDING, seqs), ids), 0)
        self.computed[slots] = length = self.length[slots]
        self.length[slots] = length + 1
        for seq in compress(seqs, map(_LISTENING, seqs)):
            seq.notify()


def _cells(slot: int, start: int, values: list[int]) -> np.ndarray:
    cells = np.empty((3, len(values)), np.int32)
    cells[0], cells[1], cells[2] = slot, np.arange(start, start + len(values)), values
    return cells
