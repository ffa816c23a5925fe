"""Decides how many draft tokens a step checks: those that promise more tokens than their time would make otherwise."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from halimede.engine.sequence import Sequence
from halimede.engine.speculation.chain import Chain, ChainProposer
from halimede.engine.speculation.costs import CostCurve, Prices
from halimede.engine.speculation.draft import Draft, Proposer
from halimede.protocol.request import COSTLY_GRAMMAR_SECONDS

_GOOD_CHANCE = 0.85  # where not even such tokens would pay, no proposer is asked
_MEMORY = 0.95  # a step, of the average gain
_CROWD, _LONGEST_REST = 8, 16  # sequences from which asking the proposers takes time; steps


class Drafter:
    def __init__(
        self,
        proposers: list[Proposer],
        max_tokens: int,
        free_rows: int,
        clock: Callable[[], float],
        adaptive: bool = True,
    ) -> None:
        """Unless it is `adaptive`, time costs nothing."""
        self.proposers, self._max_tokens, self._clock, self._adaptive = proposers, max_tokens, clock, adaptive
        self.chainer = next((each for each in proposers if isinstance(each, ChainProposer)), None)
        self._steps, self._ended = CostCurve(free_rows), 0.0
        self._tokens = self._time = 1.0  # of recent steps, as multiples of the same steps without drafts
        self._rest, self._resting = 0, 0  # steps for which a crowd is not asked about, since it last gave no draft

    def pays(self, rows: int) -> bool:
        """Now and then it says no only to time a step without drafts."""
        if not self._adaptive:
            return bool(self._max_tokens and rows)
        if self._resting and rows >= _CROWD:
            self._resting -= 1
            return False
        if not (self._max_tokens and rows and self._steps.knows(rows)):
            return False
        counts = np.array([1, rows])
        plain = Prices(self._steps, rows / float(self._steps.seconds(rows)), rows, 0)
        return bool((_GOOD_CHANCE * counts > plain.of_checking(counts)).any())

    def draft(self, seqs: list[Sequence], spare: int, extend: Callable[[Sequence, int], bool]) -> dict[Sequence, Draft]:
        """At most `spare` tokens in all, for a step in which each of `seqs` runs one token."""
        drafts = [Draft(seq, min(self._max_tokens, seq.limit - len(seq.tokens) - 1)) for seq in seqs if _may_draft(seq)]
        if not (drafts and spare):
            return {}
        plain = float(self._steps.seconds(len(seqs)))
        rate = max(self._tokens / self._time, 1) * len(seqs) / plain if self._adaptive else 0.0
        prices = Prices(self._steps, rate, len(seqs), spare)
        for proposer in self.proposers:
            proposer.propose(drafts, prices)

        offers = [(chance, draft) for draft in drafts for chance in draft.chances]
        offers.sort(key=lambda offer: -offer[0])  # stable, so each draft's tokens stay in order
        expected = np.cumsum([0, *(chance for chance, _ in offers[:spare])])
        count = int((expected - prices.of_checking(np.arange(len(expected)))).argmax())
        seconds = prices.spent + float(self._steps.seconds(len(seqs) + count))
        self._tokens += (1 - _MEMORY) * (1 + expected[count] / len(seqs) - self._tokens)
        self._time += (1 - _MEMORY) * (seconds / plain - self._time)

        self._rest = self._resting = 0 if count or prices.spent else min(2 * self._rest + 1, _LONGEST_REST)
        taken = Counter(draft for _, draft in offers[:count])
        for draft, length in taken.items():
            draft.cut(length)
        return {
            draft.seq: draft for draft, length in taken.items() if extend(draft.seq, len(draft.seq.tokens) + length)
        }

    def chain(self, seqs: list[Sequence], spare: int) -> Chain | None:
        """The same where the runner makes the drafts."""
        assert self.chainer
        return self.chainer.chain(seqs, self._max_tokens, spare, self._steps if self._adaptive else None)

    def now(self) -> float:
        return self._clock() if self._max_tokens else 0.0

    def timed(self, began: float, rows: int, chain: Chain | None = None) -> None:
        """A step that was scheduled at that time has ended. `rows` is 0 unless all its chunks were decodes."""
        if self._max_tokens:
            began, self._ended = max(began, self._ended), self._clock()
            if chain and self.chainer:
                self.chainer.timed(chain, self._ended - began, self._steps)
            elif rows:
                self._steps.add(rows, self._ended - began)

    def forget(self, seq: Sequence) -> None:
        for proposer in self.proposers:
            proposer.forget(seq)


def _may_draft(seq: Sequence) -> bool:
    return seq.speculates and not (seq.constraint and seq.constraint.cost > COSTLY_GRAMMAR_SECONDS)
