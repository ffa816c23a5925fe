"""Plans drafts that the runner makes and checks by itself, so that a step on an accelerator never waits for the host.

The host chooses only their length, from how often guesses were right and how long such steps took. It hears of the
tokens with the step's result. By then the next step may be queued, on the hope that they were all right.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halimede.engine.sequence import Sequence
from halimede.engine.slots import Slots
from halimede.engine.speculation.costs import CostCurve
from halimede.engine.speculation.model import ModelProposer
from halimede.protocol.step import COLUMNS, Executor, table

_FIRST_HOPE = 0.05  # of a step's time, for a pass that has not been timed
_FADE = 0.995  # of a pass's time, with each step that did without


class Chain(NamedTuple):
    counts: np.ndarray  # the draft tokens of each of a step's sequences
    reads: np.ndarray  # see StepPlan
    passes: int  # that take time
    timed: bool  # it reads no long context


class ChainProposer(ModelProposer):
    """It can still propose token by token, which a grammar needs."""

    def __init__(self, executor: Executor, slots: Slots, budget: int, clock: Callable[[], float]) -> None:
        super().__init__(executor, slots, budget, clock)
        self._pass_seconds: dict[int, float] = defaultdict(float)  # by the bit length of the step's sequences

    def chain(self, seqs: list[Sequence], most: int, spare: int, steps: CostCurve | None) -> Chain | None:
        """For a step in which each of `seqs` runs one token, with room for `spare` more. No `steps` means no cost."""
        able = [seq for seq in seqs if seq.speculates and not (seq.media or seq.sampling.params.watermark)]
        followers = {seq: self._follow(seq) for seq in able[: min(spare, self.shape.sequences)]}
        if not followers:
            return None
        chance = float(np.mean([each.acceptance.expected(each.own) for each in followers.values()]))
        most = min(most, self.shape.tokens, spare // len(followers))
        if not (length := self._best_length(len(seqs), len(followers), chance, most, steps) if steps else most):
            for follower in followers.values():
                follower.acceptance.skip(follower.own)
            return None

        slots, reads, left, self._pass = self._slots, [], self._budget, 0
        counts = dict.fromkeys(seqs, 0)
        for seq, follower in followers.items():
            newest, behind = int(slots.scheduled[seq.slot]), bool(slots.unconfirmed[seq.slot])
            # The runner moves a chunk back by the wrong drafts, and no draft is longer than the context before it.
            start = len(seq.tokens) if behind else min(follower.computed, newest)
            count = min(newest + 1 - start, left)
            own = min(length, seq.limit - newest - 2, len(seq.tokens) - 1, self.shape.length - newest)
            whole = start + count == newest + 1
            if own > 0 and count and (whole or not behind) and self._has_room(seq, newest):
                if whole and not slots.extend_for_guesses(seq, newest + 1 + own):
                    continue
                reads.append((seq.slot, start, count, 0, 0, whole, 0))
                counts[seq], left = own * whole, left - count
                if not whole:
                    follower.computed = start + count
        if not reads:
            return None
        passes, short = 1 if self.shape.block else max(counts.values()), self._budget - left <= len(reads) * (most + 2)
        return Chain(np.array(list(counts.values())), table(reads, COLUMNS), passes, short and passes > 0)

    def checked(self, seq: Sequence, start: int, drafted: int, accepted: int) -> None:
        """A step has checked a draft that followed the token at `start`."""
        if follower := self._followers.get(seq.id):
            follower.computed = follower.base = start + 1
            for place in range(min(accepted + 1, drafted)):
                self._count(follower, 0.5, place < accepted)

    def timed(self, chain: Chain, seconds: float, steps: CostCurve) -> None:
        """Whatever a plain step of as many rows does not explain is put down to the passes."""
        if chain.timed:
            size, rows = len(chain.counts).bit_length(), len(chain.counts) + chain.counts.sum()
            each, before = max(seconds - float(steps.seconds(rows)), 0) / chain.passes, self._pass_seconds[size]
            self._pass_seconds[size] += 0.2 * (min(each, 2 * before + 0.1 * seconds) - before)

    def _best_length(self, rows: int, drafts: int, chance: float, most: int, steps: CostCurve) -> int:
        lengths, size = np.arange(most + 1), rows.bit_length()
        each = self._pass_seconds[size] or _FIRST_HOPE * float(steps.seconds(rows))
        seconds = steps.seconds(rows + drafts * lengths) + each * (lengths > 0 if self.shape.block else lengths)
        best = int(((rows + drafts * (np.cumsum(chance**lengths) - 1)) / seconds).argmax())
        self._pass_seconds[size] *= 1 if best else _FADE
        return best
