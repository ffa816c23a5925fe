"""The running sequences' counts, as arrays by slot, so that a step's usual work is a few operations on all of them.

There are no prefill and decode phases: a sequence has tokens, and counts of those scheduled and computed. The runner
has a slot of the same number for each, and `describe` tells it what it lacks.
"""

import time

import numpy as np

from halimede.engine.blocks import BlockPool
from halimede.engine.sequence import Sequence
from halimede.protocol.step import NO_CELLS, SLOT, StepPlan

_END_MASK = (1 << 14) - 1


class Slots:
    def __init__(self, count: int, pool: BlockPool) -> None:
        self.pool, self.seqs = pool, np.empty(count, object)
        self.length, self.prompt_length, self.limit = np.zeros((3, count), np.int32)
        self.scheduled = np.zeros(count, np.int32)  # tokens given to the executor
        self.unconfirmed = np.zeros(count, np.int32)  # of those, the runner's own drafts, which count as right so far
        self.computed = np.zeros(count, np.int32)  # tokens whose results came back
        self.room = np.zeros(count, np.int32)  # tokens that its pages hold
        self.sent = np.zeros(count, np.int32)  # tokens that the runner has
        self._sent_room = np.zeros(count, np.int32)  # 0 until the runner has heard of the sequence
        self.generation = np.zeros(count, np.int32)  # grows when a sequence leaves, so that a late result shows
        self.output_at = np.zeros(count)  # 0 before the first
        self.constrained = np.zeros(count, bool)
        self.bare = np.zeros(count, bool)  # its next output may be a bare id
        self.open = 0  # in the runner, once it has had every plan so far
        self.released: list[int] = []  # since the last plan
        self._free = list(reversed(range(count)))
        self._ends = np.zeros(_END_MASK + 1, np.int32)  # by a token's low bits: the sequences that it may end
        self._ends[-2:] = 1  # the negative tokens of rows that failed

    def assign(self, seq: Sequence, computed: int) -> None:
        """For a sequence that has its pages."""
        seq.slot = slot = self._free.pop()
        self.seqs[slot], self.scheduled[slot], self.computed[slot] = seq, computed, computed
        self.length[slot], self.prompt_length[slot], self.limit[slot] = len(seq.tokens), seq.prompt_length, seq.limit
        self.room[slot], self.constrained[slot] = self.pool.room(seq), seq.constraint is not None
        self.output_at[slot], self.unconfirmed[slot] = 0, 0
        for token in seq.ends:
            self._ends[token & _END_MASK] += 1

    def extend(self, seq: Sequence, tokens: int) -> bool:
        """Finds pages for so many of the sequence's tokens, if the pool has them."""
        if tokens > self.room[seq.slot] and self.pool.grow(seq, tokens):
            self.room[seq.slot] = self.pool.room(seq)
        return bool(tokens <= self.room[seq.slot])

    def extend_for_guesses(self, seq: Sequence, tokens: int) -> bool:
        undoable = all(group.can_undo(len(seq.tokens) - 1, tokens) for group in self.pool.groups)
        return undoable and self.extend(seq, tokens)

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
        self.generation[slot] += 1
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
        """Give each of these sequences its next token, as a bare id."""
        self.computed[slots] = length = self.length[slots]
        self.length[slots] = length + 1
        seqs = self.seqs[slots].tolist()
        for seq, token in zip(seqs, tokens.tolist(), strict=True):
            seq.tokens.append(token)
            seq.outbox.pending.append(token)
        for seq in seqs:  # only now, so that a reader of many finds them all
            if seq.outbox.listening:
                seq.notify()


def _cells(slot: int, start: int, values: list[int]) -> np.ndarray:
    cells = np.empty((3, len(values)), np.int32)
    cells[0], cells[1], cells[2] = slot, np.arange(start, start + len(values)), values
    return cells
