"""What a step costs by its number of rows, as measured while serving, and so what a draft token has to be worth."""

import math
from dataclasses import dataclass

import numpy as np

_ROWS = np.unique([*range(1, 9), *(count << shift for shift in range(1, 19) for count in (5, 6, 8))]).astype(float)
_FADE = 0.99  # of a size's evidence, with every step
_SURE = 1.2  # evidence: two recent steps
_RELAX = 0.0005  # a step, of the gap between a size and the larger ones
_DRIFT = 0.15  # of the level, after which a size is timed again
_OUTLIER = math.log(2)


class CostCurve:
    """A step's time is a level times a shape. The level follows the machine's load and the contexts' lengths, and the
    shape follows the kernels' tiles. Sizes that have not been seen lie on a smooth guess.
    """

    def __init__(self, free_rows: int) -> None:
        self.measured = False
        self._guess = np.log(np.hypot(1, _ROWS / (2 * free_rows)))
        self._level, self._shape, self._evidence = 0.0, np.zeros(len(_ROWS)), np.zeros(len(_ROWS))
        self._curve = np.exp(self._guess)
        self._last, self._changes = -1, np.zeros(len(_ROWS))  # the last step's size, and the steps that changed to each
        self._timed_at = np.zeros(len(_ROWS))  # the level at each size's last step

    def seconds(self, rows: np.ndarray | int) -> np.ndarray:
        return np.interp(rows, _ROWS, self._curve)

    def knows(self, rows: int) -> bool:
        size = _nearest(rows)
        return bool(self._evidence[size] >= _SURE and abs(self._level - self._timed_at[size]) < _DRIFT)

    def add(self, rows: int, seconds: float) -> None:
        size, shape, evidence = _nearest(rows), self._shape, self._evidence
        error = math.log(max(seconds, 1e-9)) - math.log(np.interp(rows, _ROWS, np.exp(self._logs())))
        evidence *= _FADE
        evidence[size] += 1
        changed, self._last = size != self._last, size
        self._changes *= _FADE
        self._changes[size] += changed
        if not self.measured or (error < 0 and evidence.sum() < 2):  # the very first step may have been cold
            self._level, self.measured = self._level + error, True
        else:
            # Only a change of size tells the shape from the level, so a long run of one size does not outweigh it.
            own = 0.7 / (self._changes if changed else evidence)[size]
            error = min(max(error, -_OUTLIER), _OUTLIER)
            shape[size] += own * error
            shape[size + 1 :] += own * error / (1 + evidence[size + 1 :])  # larger sizes, as far as they are unknown
            self._level += 0.15 * (1 - own) * error
        shape[size + 1 :] += _RELAX * (shape[size] - shape[size + 1 :])  # a size that once looked dear is tried again
        self._timed_at[size], seen = self._level, evidence > 0
        self._shape = np.interp(_ROWS, _ROWS[seen], shape[seen])
        self._curve = np.minimum.accumulate(np.exp(self._logs())[::-1])[::-1]  # fewer rows never cost more

    def _logs(self) -> np.ndarray:
        return self._level + self._guess + self._shape


@dataclass(slots=True)
class Prices:
    """For one step. Time is priced in the tokens that the replica usually makes in that time."""

    steps: CostCurve
    rate: float  # tokens a second
    rows: int  # of the step without drafts
    spare: int  # the most draft tokens that it can take
    spent: float = 0.0  # seconds, by the proposers

    def of_checking(self, drafted: np.ndarray | int) -> np.ndarray:
        return self.rate * (self.steps.seconds(np.add(drafted, self.rows)) - self.steps.seconds(self.rows))


def _nearest(rows: int) -> int:
    return int(np.abs(_ROWS - rows).argmin())
