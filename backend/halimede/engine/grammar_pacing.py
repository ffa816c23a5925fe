"""Keeps costly grammars from holding up the other sequences. Masks are worked out on the step's own thread."""

from collections.abc import Callable

import numpy as np

from halimede.engine.slots import Slots
from halimede.protocol.request import COSTLY_GRAMMAR_SECONDS

SHARE = 0.2  # of the time, while other sequences are decoding
STEP_SECONDS = 0.02  # in one step; the last sequence that is taken may run over


class GrammarPacing:
    """A token bucket of seconds, which the sequences with a costly grammar draw on in turn."""

    def __init__(self, slots: Slots, clock: Callable[[], float]) -> None:
        self._slots, self._clock = slots, clock
        self._credit, self._filled_at = STEP_SECONDS, 0.0

    def select(self, ready: np.ndarray) -> np.ndarray:
        """Those of these slots that may decode in this step. If there are any, it gives at least one."""
        slots = self._slots
        constrained = ready[slots.constrained[ready]].tolist()
        costs = {slot: slots.seqs[slot].constraint.cost for slot in constrained}
        costly = [slot for slot, cost in costs.items() if cost > COSTLY_GRAMMAR_SECONDS]
        if not costly:
            return ready

        now = self._clock()
        earned = (now - self._filled_at) * SHARE
        alone = len(costly) == len(ready)
        self._credit = STEP_SECONDS if alone else min(self._credit + earned, STEP_SECONDS)
        self._filled_at = now
        held = []
        for slot in sorted(costly, key=lambda slot: slots.output_at[slot]):
            if self._credit > 0:
                self._credit -= costs[slot]
            else:
                held.append(slot)
        return ready[~np.isin(ready, held)]
