"""How often a draft model is right: in all, for one request, and by its own confidence."""

from collections import defaultdict
from collections.abc import Hashable

_HOPE = 0.75  # of a draft model that has not been tried
_BINS = 10


class Rate:
    """Counts that fade, so that with no news it goes back to its prior."""

    __slots__ = ("hits", "tries")

    def __init__(self) -> None:
        self.hits = self.tries = 0.0

    def value(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.tries + weight)

    def add(self, right: bool, fade: float) -> None:
        self.hits, self.tries = self.hits * fade + right, self.tries * fade + 1

    def fade(self, factor: float) -> None:
        self.hits, self.tries = self.hits * factor, self.tries * factor


class Acceptance:
    """Of one kind of request. Greedy, sampled and constrained ones differ."""

    def __init__(self) -> None:
        self._all = Rate()
        self._bins: dict[Hashable, Rate] = defaultdict(Rate)

    def expected(self, own: Rate) -> float:
        """For a request's next token, before the draft model has run."""
        return own.value(self._all.value(_HOPE, 2), 12)

    @property
    def hopeless(self) -> bool:
        return self._all.tries >= 7 and self._all.hits < 0.1 * self._all.tries

    def chance(self, confidence: float) -> float:
        """For a token that it has proposed."""
        prior = (0.3 + 0.7 * confidence) * min(self._all.value(_HOPE, 2) / 0.6, 1)
        return self._bins[int(confidence * _BINS)].value(prior, 8)

    def add(self, own: Rate, confidence: float, right: bool) -> None:
        own.add(right, 0.97)
        self._all.add(right, 0.99)
        self._bins[int(confidence * _BINS)].add(right, 0.995)

    def skip(self, own: Rate) -> None:
        """A step went by without a try. In time there is another, however bad the last ones were."""
        own.fade(0.98)
        self._all.fade(0.998)
