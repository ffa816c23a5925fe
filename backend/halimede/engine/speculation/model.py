"""Proposes tokens with a draft model, one pass for each, for as long as the next pass promises more than it costs.

The draft's cache uses each sequence's first block table. It is filled only when a draft is wanted, so prompts, and
requests under load, cost the draft nothing. `BlockPool.drafted` says which blocks it already has.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from halimede.engine.chunks import mask_table
from halimede.engine.sequence import Sequence
from halimede.engine.slots import Slots
from halimede.engine.speculation.acceptance import Acceptance, Rate
from halimede.engine.speculation.costs import CostCurve, Prices
from halimede.engine.speculation.draft import Draft
from halimede.protocol.step import COLUMNS, Executor, StepPlan, table

_HORIZON = 64  # steps, over which reading a context has to pay for itself
_TRIAL = 3  # passes that read no context, after which their time is believed
_STALE = 500  # steps without a pass, after which it no longer is


@dataclass(slots=True)
class _Follower:
    """What is known of one sequence between steps."""

    acceptance: Acceptance
    own: Rate = field(default_factory=Rate)
    place: tuple[int, int] = (-1, -1)  # its slot and the slot's generation, which change when it loses its blocks
    computed: int = 0  # tokens in the draft's cache
    published: int = 0  # of its blocks, those known to be in `BlockPool.drafted`
    base: int = 0  # the sequence's length when it was last drafted for
    guesses: list[int] = field(default_factory=list)  # the tokens from there on, whether or not a step checked them
    confidences: list[float] = field(default_factory=list)  # of the last of them, which the model proposed


class ModelProposer:
    def __init__(
        self, executor: Executor, slots: Slots, budget: int, clock: Callable[[], float], reads_target: bool
    ) -> None:
        """A pass takes up to `budget` tokens. A head that `reads_target` takes the target's hidden states too."""
        self._executor, self._slots, self._pool, self._budget = executor, slots, slots.pool, budget
        self._clock, self._can, self._reads_target = clock, executor.capabilities, reads_target
        self._passes, self._timings, self._idle = CostCurve(self._can.free_rows), 0, 0
        self._kinds: dict[tuple[bool, bool], Acceptance] = defaultdict(Acceptance)
        self._followers: dict[int, _Follower] = {}

    def propose(self, drafts: list[Draft], prices: Prices) -> None:
        self._idle += 1
        if self._idle == _STALE:
            self._passes, self._timings = CostCurve(self._can.free_rows), 0
        rows = prices.rows + sum(len(draft.tokens) for draft in drafts if draft.seq.media)
        price = prices.rate * float(self._seconds(len(drafts), prices)) / len(drafts)
        kept = {draft: self._kept(draft, price) for draft in drafts if not draft.seq.media}  # it is shown no images
        rows += sum(kept.values())
        while chosen := self._choose(kept, rows - prices.rows, prices):
            kept = {draft: len(draft.tokens) for draft in self._run(chosen, prices)}
            rows += len(kept)
        for draft in drafts:
            if (follower := self._followers.get(draft.seq.id)) and not follower.confidences:
                follower.acceptance.skip(follower.own)

    def forget(self, seq: Sequence) -> None:
        if follower := self._followers.pop(seq.id, None):
            self._learn(seq, follower)

    def _kept(self, draft: Draft, price: float) -> int:
        """Brings the sequence's follower up to date. Gives how many of the draft's tokens the model cannot better."""
        seq, pool = draft.seq, self._pool
        if (follower := self._followers.get(seq.id)) is None:
            kind = bool(seq.sampling.params.temperature), seq.constraint is not None
            follower = self._followers[seq.id] = _Follower(self._kinds[kind])
        self._learn(seq, follower)
        if follower.place != (place := (seq.slot, int(self._slots.generation[seq.slot]))):
            follower.place, follower.computed, follower.published = place, 0, 0
        self._publish(seq, follower)
        blocks = seq.tables[0]
        while (index := follower.computed // pool.block_size) < len(blocks) and blocks[index] in pool.drafted:
            follower.computed = (index + 1) * pool.block_size

        count, worth = 0, follower.acceptance.expected(follower.own) - price
        while count < len(draft.tokens) and draft.chance(count + 1) >= worth * draft.chance(count):
            count += 1
        return count

    def _publish(self, seq: Sequence, follower: _Follower) -> None:
        full = min(follower.computed, len(seq.tokens)) // self._pool.block_size
        self._pool.drafted.update(seq.tables[0][follower.published : full])
        follower.published = full

    def _learn(self, seq: Sequence, follower: _Follower) -> None:
        """Hold the last guesses against the tokens that came."""
        first, right = len(follower.guesses) - len(follower.confidences), 0
        for guess, token in zip(follower.guesses, seq.tokens[follower.base :], strict=False):
            if right >= first:
                follower.acceptance.add(follower.own, follower.confidences[right - first], guess == token)
            if guess != token:
                break
            right += 1
        # Such a head ran its guesses on its own hidden states, and now has the model's.
        follower.computed = min(follower.computed, follower.base + (0 if self._reads_target else right))
        follower.base, follower.guesses, follower.confidences = len(seq.tokens), [], []

    def _choose(self, kept: dict[Draft, int], drafted: int, prices: Prices) -> dict[Draft, int]:
        """Those whose next token is worth a pass, and a row of the step."""
        offers = []
        for draft, count in kept.items():
            seq, follower = draft.seq, self._followers[draft.seq.id]
            if count < draft.room and len(seq.tokens) + count <= self._can.draft_length:
                worth = draft.chance(count) * follower.acceptance.expected(follower.own)
                if (unread := len(seq.tokens) - follower.computed) > 2:
                    steps = min(max((seq.limit - len(seq.tokens)) / 2, 1), _HORIZON)
                    worth -= prices.rate * float(self._seconds(unread, prices) - self._seconds(1, prices)) / steps
                offers.append((worth, draft))
        offers.sort(key=lambda offer: -offer[0])
        del offers[max(prices.spare - drafted, 0) :]
        if not offers:
            return {}
        counts = np.arange(1, len(offers) + 1)
        costs = prices.rate * self._seconds(counts, prices) + prices.of_checking(drafted + counts)
        gains = np.cumsum([worth for worth, _ in offers]) - costs + prices.of_checking(drafted)
        return {draft: kept[draft] for _, draft in offers[: gains.argmax() + 1]} if gains.max() > 0 else {}

    def _run(self, chosen: dict[Draft, int], prices: Prices) -> list[Draft]:
        """One pass. Gives the drafts that gained a token. A long context takes several steps to read."""
        chunks, running, left = [], [], self._budget
        for draft, kept in chosen.items():
            seq, follower = draft.seq, self._followers[draft.seq.id]
            if left and self._slots.extend_for_guesses(seq, end := len(seq.tokens) + kept):
                start = min(follower.computed, end - 1)
                count = min(end - start, left)
                if whole := start + count == end:
                    draft.cut(kept)
                chunks.append((seq.slot, start, count, 0, 0, whole, whole and seq.constraint is not None))
                follower.computed, follower.guesses, left = start + count, draft.tokens[:kept], left - count
                running.append((draft, follower, whole))
        if not running:
            return []
        plan = StepPlan(table(chunks, COLUMNS))
        self._slots.describe(plan, {draft.seq: draft.tokens for draft, _, _ in running if draft.tokens})
        masks = [draft.next_mask() for draft, _, whole in running if whole and draft.seq.constraint]
        began = self._clock()
        result = self._executor.propose(plan, mask_table(masks) if masks else None)
        self._passes.add(self._budget - left, seconds := self._clock() - began)
        self._timings, self._idle = self._timings + (self._budget - left <= 2 * len(running)), 0
        prices.spent += min(seconds, float(self._passes.seconds(2 * len(running))))  # less the reading of contexts

        grown = []
        for (draft, follower, whole), token, confidence in zip(running, *result, strict=True):
            self._publish(draft.seq, follower)
            if whole:
                follower.guesses.append(token)
                follower.confidences.append(confidence)
                if draft.add(token, follower.acceptance.chance(confidence)):
                    grown.append(draft)
        return grown

    def _seconds(self, rows: np.ndarray | int, prices: Prices) -> np.ndarray:
        """Without recent timings it errs low: a draft that looked too slow would never be timed again."""
        hope = 0.1 * prices.steps.seconds(rows)
        if not self._passes.measured:
            return hope
        seconds = self._passes.seconds(rows)
        return seconds if self._timings >= _TRIAL else np.minimum(seconds, hope + seconds - self._passes.seconds(1))
