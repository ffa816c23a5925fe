"""Proposes tokens with a draft model, one pass for each, for as long as the next pass promises more than it costs.

The draft's cache uses each sequence's first block table. It is filled only when a draft is wanted, so prompts, and
requests under load, cost the draft nothing. `BlockPool.drafted` says which blocks it already has.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from loguru import logger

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
class Follower:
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
    def __init__(self, executor: Executor, slots: Slots, budget: int, clock: Callable[[], float]) -> None:
        """A pass takes up to `budget` tokens."""
        assert executor.capabilities.draft
        self._executor, self._slots, self._pool, self._budget = executor, slots, slots.pool, budget
        self._clock, self._can, self.shape = clock, executor.capabilities, executor.capabilities.draft
        self._passes, self._timings, self._idle = CostCurve(self._can.free_rows), 0, 0
        self._kinds: dict[tuple[bool, bool], Acceptance] = defaultdict(Acceptance)
        self._followers: dict[int, Follower] = {}
        self._pass, self._warned = 0, False  # the passes of this step so far

    def propose(self, drafts: list[Draft], prices: Prices) -> None:
        self._idle += 1
        if self._idle == _STALE:
            self._passes, self._timings = CostCurve(self._can.free_rows), 0
        rows = prices.rows + sum(len(draft.tokens) for draft in drafts if draft.seq.media)
        price = prices.rate * float(self._seconds(len(drafts), prices)) / len(drafts)
        kept = {draft: self._kept(draft, price) for draft in drafts if not draft.seq.media}  # it is shown no images
        rows += sum(kept.values())
        self._pass = 0
        while self._pass < self.shape.tokens and (chosen := self._choose(kept, rows - prices.rows, prices)):
            kept = {draft: len(draft.tokens) for draft in self._run(chosen, prices)}
            rows, self._pass = rows + len(kept), self._pass + 1
        for draft in drafts:
            if (follower := self._followers.get(draft.seq.id)) and not follower.confidences:
                follower.acceptance.skip(follower.own)

    def forget(self, seq: Sequence) -> None:
        if follower := self._followers.pop(seq.id, None):
            self._learn(seq, follower)

    def _follow(self, seq: Sequence) -> Follower:
        """The sequence's follower, brought up to date."""
        pool = self._pool
        if (follower := self._followers.get(seq.id)) is None:
            kind = bool(seq.sampling.params.temperature), seq.constraint is not None
            follower = self._followers[seq.id] = Follower(self._kinds[kind])
        self._learn(seq, follower)
        if follower.place != (place := (seq.slot, int(self._slots.generation[seq.slot]))):
            follower.place, follower.computed, follower.published = place, 0, 0
        self._publish(seq, follower)
        blocks = seq.tables[0]
        while (index := follower.computed // pool.block_size) < len(blocks) and blocks[index] in pool.drafted:
            follower.computed = (index + 1) * pool.block_size
        return follower

    def _kept(self, draft: Draft, price: float) -> int:
        """How many of the draft's tokens the model cannot better."""
        follower = self._follow(draft.seq)
        count, worth = 0, follower.acceptance.expected(follower.own) - price
        while count < len(draft.tokens) and draft.chance(count + 1) >= worth * draft.chance(count):
            count += 1
        return count

    def _publish(self, seq: Sequence, follower: Follower) -> None:
        full = min(follower.computed, len(seq.tokens)) // self._pool.block_size
        self._pool.drafted.update(seq.tables[0][follower.published : full])
        follower.published = full

    def _learn(self, seq: Sequence, follower: Follower) -> None:
        """Hold the last guesses against the tokens that came."""
        first, right = len(follower.guesses) - len(follower.confidences), 0
        for guess, token in zip(follower.guesses, seq.tokens[follower.base :], strict=False):
            if right >= first:
                self._count(follower, follower.confidences[right - first], guess == token)
            if guess != token:
                break
            right += 1
        # Such a head ran its guesses on its own hidden states, and now has the model's.
        follower.computed = min(follower.computed, follower.base + (0 if self.shape.reads_target else right))
        follower.base, follower.guesses, follower.confidences = len(seq.tokens), [], []

    def _count(self, follower: Follower, confidence: float, right: bool) -> None:
        follower.acceptance.add(follower.own, confidence, right)
        if follower.acceptance.hopeless and not self._warned:
            self._warned = True
            logger.warning(
                "Nearly all of the draft's guesses are wrong, so it is off but for a rare try. Is it for this model?"
            )

    def _has_room(self, seq: Sequence, newest: int) -> bool:
        """Whether the draft can guess the token after this position. A block needs pages for all its tokens."""
        in_reach = newest < self.shape.length or (self.shape.block and self._pass)
        return bool(in_reach) and (self._pass > 0 or self._slots.extend(seq, newest + self.shape.block))

    def _choose(self, kept: dict[Draft, int], drafted: int, prices: Prices) -> dict[Draft, int]:
        """Those whose next token is worth a pass, and a row of the step."""
        offers = []
        for draft, count in kept.items():
            seq, follower = draft.seq, self._followers[draft.seq.id]
            if count < draft.room and self._has_room(seq, len(seq.tokens) + count - 1):
                chance = follower.acceptance.expected(follower.own)
                worth = draft.chance(count) * chance
                if self.shape.block and not self._pass:  # the next tokens come with it
                    worth += chance**2 + chance**3
                if (unread := len(seq.tokens) - follower.computed) > 2:
                    steps = min(max((seq.limit - len(seq.tokens)) / 2, 1), _HORIZON)
                    worth -= prices.rate * float(self._seconds(unread, prices) - self._seconds(1, prices)) / steps
                offers.append((worth, draft))
        offers.sort(key=lambda offer: -offer[0])
        del offers[min(max(prices.spare - drafted, 0), self.shape.sequences) :]
        if not offers:
            return {}
        counts = np.arange(1, len(offers) + 1)
        costs = prices.rate * self._seconds(counts, prices) * (not self._looks_up) + prices.of_checking(
            drafted + counts
        )
        gains = np.cumsum([worth for worth, _ in offers]) - costs + prices.of_checking(drafted)
        return {draft: kept[draft] for _, draft in offers[: gains.argmax() + 1]} if gains.max() > 0 else {}

    @property
    def _looks_up(self) -> bool:
        """Whether this pass only takes what the first has computed."""
        return bool(self.shape.block and self._pass)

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
        plan = StepPlan(table(chunks, COLUMNS), draft_pass=self._pass)
        self._slots.describe(plan, {draft.seq: draft.tokens for draft, _, _ in running if draft.tokens})
        masks = [draft.next_mask() for draft, _, whole in running if whole and draft.seq.constraint]
        began = self._clock()
        result = self._executor.propose(plan, mask_table(masks) if masks else None)
        seconds = self._clock() - began
        if not self._looks_up:
            self._passes.add(self._budget - left, seconds)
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
