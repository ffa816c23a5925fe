"""Decides what one replica runs in each step: one token budget goes to catching sequences up, in order of urgency."""

import bisect
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from halimede.config.engine import EngineConfig
from halimede.engine.chunks import ScheduledStep, take_result
from halimede.engine.gate import Gate
from halimede.engine.grammar_pacing import GrammarPacing
from halimede.engine.queue import RequestQueue
from halimede.engine.sequence import Sequence
from halimede.engine.shares import rank, victim_among
from halimede.engine.slots import Slots
from halimede.engine.speculation.chain import Chain
from halimede.engine.speculation.draft import Draft
from halimede.engine.speculation.drafter import Drafter
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.histogram import Histogram
from halimede.protocol.request import EngineOutput, EngineStats
from halimede.protocol.step import (
    COLUMNS,
    COUNT,
    DRAFTS,
    MASKED,
    SAMPLES,
    SLOT,
    START,
    Capabilities,
    StepPlan,
    StepResult,
    table,
)
from halimede.protocol.weights import FIRST_VERSION

LOAD_IN_TOKENS = 64  # between replicas, one more running sequence weighs as much as this many cached tokens
PROMPTS_AT_ONCE = 8  # while a long prompt is being read, a short one can pass it and the rest of so many


@dataclass(slots=True)
class _Budget:
    """What the step that is being put together may still take, and the prompts' chunks that it has."""

    tokens: int
    prefills: int  # sequences that may still read their prompt
    swaps: int  # victims that may still move to host space
    chunks: list[tuple[int, ...]] = field(default_factory=list)
    chain: Chain | None = None  # the drafts that the runner is to make
    first: Sequence | None = None  # whose chunk is the first of those


class Scheduler:
    def __init__(
        self,
        config: EngineConfig,
        can: Capabilities,
        queue: RequestQueue,
        slots: Slots,
        drafter: Drafter,
        totals: EngineStats,
        gaps: Histogram,
        clock: Callable[[], float],
    ) -> None:
        """`gaps` gets the time between each sequence's outputs."""
        self._config, self._can, self._queue, self._drafter = config, can, queue, drafter
        self._totals, self._gaps = totals, gaps
        self.slots, self.pool = slots, slots.pool
        self.running: list[Sequence] = []  # sorted, like `waiting`, the most urgent first
        self.waiting: list[Sequence] = []  # claimed from the queue and holding no blocks, mostly after preemption
        self.gates: list[Gate] = []
        self.parked: set[Sequence] = set()  # claimed too, and held by a gate
        self.woken = False
        self._admits = self._runs = True  # see EngineState
        self._version = FIRST_VERSION
        self._order: np.ndarray | None = None  # the slots of `running`, until it changes
        self._bounded = any(group.bounded for group in self.pool.groups)
        self._grammars = GrammarPacing(slots, clock)
        self._full = False  # the last sequence that it looked at did not fit

    def schedule(self) -> ScheduledStep | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        config, s = self._config, self.slots
        swaps = len(self.running) if config.max_swaps_per_step is None else config.max_swaps_per_step
        tokens = -(-config.max_num_batched_tokens // self._can.stages)  # a pipeline's batches share it
        budget = _Budget(tokens, config.max_num_prefills or config.max_num_seqs, swaps)
        self.woken = False
        for gate in self.gates:
            for seq in self.parked.intersection(gate.poll()):
                self.parked.remove(seq)
                bisect.insort(self.waiting, seq)
        for seq in [seq for seq in (*self.running, *self.waiting, *self.parked) if seq.abort]:
            self._end(seq, EngineOutput(error=seq.abort))
        self._make_way(budget)
        if self._bounded:
            self._grow_prompts(budget)

        # Decodes go first, so a long prompt delays them by one chunk at a time.
        order = self._running_slots()
        reading = self._reading(order)
        prefills = sorted(s.seqs[order[reading]].tolist(), key=rank)
        chunks, drafts = self._decode(budget, order[~reading] if prefills else order, not prefills)
        for seq in self._let_short_prompts_pass(budget, prefills):
            self._admit(budget, seq.priority)
            self._prefill(budget, seq)
        self._admit(budget, math.inf)
        if budget.chunks:
            chunks = np.hstack([chunks, table(budget.chunks, COLUMNS)])
        return self._step(chunks, drafts, not budget.chunks, budget.chain)

    def update(self, step: ScheduledStep, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        s, chunks = self.slots, step.plan.chunks
        if result.open_slots != step.open_slots:
            raise RuntimeError(f"the runner holds {result.open_slots} sequences, and should hold {step.open_slots}")
        self._drafter.timed(step.began, len(result.tokens) * step.decodes, step.chain if step.decodes else None)
        if not step.decodes:
            self._totals.prompt_step_tokens += int(chunks[COUNT].sum())
            self._totals.prompt_step_seconds += self._drafter.now() - step.began
        slots, ends = chunks[SLOT].astype(np.intp), step.plan.logit_counts.cumsum()
        if step.plan.unconfirmed is not None:  # where they really began is known by now
            chunks = chunks.copy()
            chunks[START] = np.where(step.plan.unconfirmed, s.length[slots] - 1, chunks[START])
        tokens, lengths = result.tokens[ends - 1], chunks[START] + 2
        live = s.generation[slots] == step.generation  # the others were preempted or stopped meanwhile
        self._gaps.add_all(s.gaps(slots[live & (chunks[SAMPLES] > 0)]))
        bare = live & s.bare[slots] & (lengths < s.limit[slots]) & ~s.may_end(tokens)
        if step.drafts or step.chain:
            bare &= chunks[DRAFTS] == 0
        if len(plain := slots[bare]):
            s.append(plain, tokens[bare])
            s.sent[plain] += self._can.pending_tokens
            self._totals.generated_tokens += len(plain)
            for slot in plain[s.computed[plain] % self.pool.block_size == 0].tolist():
                self._publish(s.seqs[slot])
        if len(plain) < len(slots):
            for index in np.flatnonzero(live & ~bare).tolist():
                seq = step.seqs[index]
                if not (seq.abort or seq.ended):
                    drafts = step.drafts[seq].tokens if seq in step.drafts else result.drafts.get(seq.slot, [])
                    self._advance(seq, chunks[:, index].tolist(), drafts, result, int(ends[index]))

    def bid(self, seq: Sequence, ahead: int) -> tuple[bool, int]:
        """Whether this replica is full, then its load less what it has cached of `seq`. Any thread may ask."""
        load = len(self.running) + len(self.waiting) + ahead
        full = load >= self._config.max_num_seqs or (self._full and load > 0)
        return full, load * LOAD_IN_TOKENS - self.pool.lookup(seq)

    @property
    def stalled(self) -> bool:
        """After a turn that ran nothing: whether some sequence waits for a gate or for blocks."""
        held = self.running or self.waiting or self.parked
        return bool(held or not self._admits or (self._full and self._queue.first(self)))

    def follow(self, admits: bool, runs: bool, version: str) -> None:
        """With no step in flight. Sequences that may not run are preempted."""
        self._admits, self._runs, self._version = admits, runs, version
        self.slots.bare[:] = False  # so that each one's next output names the version
        while self.running and not runs:
            self._preempt(_Budget(0, 0, len(self.running)))

    def take_over(self, old: "Scheduler") -> None:
        """Its sequences have no pages."""
        self._queue.hand_over(old, self)
        self.waiting = sorted([*old.waiting, *old.parked])
        for seq in self.waiting:
            seq.published = 0
            if seq.prompt_scores:
                seq.prompt_scores = []

    def wake(self) -> None:
        """Have `schedule` called soon. Any thread may ask."""
        self._queue.wake(self)

    def _caches(self, seq: Sequence) -> bool:
        return seq.shares_blocks and self._can.prefix_reuse

    def _running_slots(self) -> np.ndarray:
        if self._order is None:
            self._order = np.array([seq.slot for seq in self.running], np.intp)
        return self._order

    def _reading(self, slots: np.ndarray) -> np.ndarray:
        """Whether each has a prompt to read, or tokens that it lost when it was preempted."""
        s = self.slots
        return s.scheduled[slots] < np.maximum(s.prompt_length[slots], s.length[slots] - 1)

    def _step(
        self, chunks: np.ndarray, drafts: dict[Sequence, Draft], decodes: bool, chain: Chain | None
    ) -> ScheduledStep | None:
        """Even with no chunk, a sequence that waits for a gate may need copies, and an idle runner can free slots."""
        s, plan = self.slots, StepPlan(chunks)
        self.pool.host.flush(plan)
        if not (len(plan) or plan.swap_out or plan.swap_in or (s.released and not self.running)):
            return None
        s.describe(plan, {seq: draft.tokens for seq, draft in drafts.items()})
        slots = chunks[SLOT].astype(np.intp)
        step = ScheduledStep(plan, s.seqs[slots], s.generation[slots], s.open, drafts, self._drafter.now(), decodes)
        if self._drafter.chainer and (unconfirmed := s.unconfirmed[slots]).any():
            plan.unconfirmed = unconfirmed
        if chain:
            step.chain, plan.reads = chain, chain.reads
            s.unconfirmed[slots] += chunks[DRAFTS]
        chunks[MASKED] = masked = s.constrained[slots] & chunks[SAMPLES]
        step.ahead = plan.masked and bool((masked & (chunks[START] >= s.length[slots])).any())
        for gate in self.gates:
            gate.complete(step)
        self._totals.steps += len(plan) > 0
        return step

    def _advance(self, seq: Sequence, chunk: list[int], drafts: list[int], result: StepResult, end: int) -> None:
        s, slot, totals = self.slots, seq.slot, self._totals
        if drafts and any(end - 1 - len(drafts) <= row < end for row in result.errors):
            seq.speculates = False  # a wrong draft token may be what overflowed
            self._release(seq)  # so that a later step which is in flight counts for nothing
            return bisect.insort(self.waiting, seq)
        try:
            output = take_result(seq, chunk, drafts, result, end)
        except RequestError as error:
            return self._end(seq, EngineOutput(error=error))
        s.computed[slot], s.length[slot] = chunk[START] + chunk[COUNT], len(seq.tokens)
        if drafts:  # the cache holds the wrong draft tokens too, until the next chunk overwrites them
            s.scheduled[slot] -= s.computed[slot] - (len(seq.tokens) - 1)
            s.computed[slot] = len(seq.tokens) - 1
        if drafts and slot in result.drafts and self._drafter.chainer:
            s.unconfirmed[slot] -= len(drafts)
            self._drafter.chainer.checked(seq, chunk[START], len(drafts), len(seq.tokens) - 2 - chunk[START])
        self._publish(seq)
        if output is None:
            return
        output.version = self._version
        if self._can.pending_tokens:
            s.sent[slot] = len(seq.tokens)
        s.bare[slot] = seq.constraint is None and output.logprobs is None
        totals.generated_tokens += len(output.tokens)
        if drafts:
            totals.drafts += 1
            totals.drafted_tokens += len(drafts)
            totals.accepted_tokens += len(output.tokens) - 1
        if output.finish is None:
            seq.send(output)
        else:
            self._end(seq, output)

    def _publish(self, seq: Sequence) -> None:
        computed = int(self.slots.computed[seq.slot])
        if self._caches(seq):
            self.pool.publish(seq, computed)
        self.pool.trim(seq, computed)

    def _decode(self, budget: _Budget, slots: np.ndarray, alone: bool) -> tuple[np.ndarray, dict[Sequence, Draft]]:
        """The chunks of these sequences' next tokens, and their drafts. `alone` says that no prompt is being read."""
        s, share = self.slots, -(-len(slots) // self._batches(len(slots)))
        speculate = alone and self._drafter.pays(share)
        chains = speculate and self._drafter.chainer is not None and not s.constrained[slots].any()
        known = s.length[slots]
        if self._can.pending_tokens:  # it may be given the token that a step in flight is drawing
            known = self._with_pending(slots, known, speculate, chains)
        slots = self._grammars.select(slots[s.scheduled[slots] < known])[: min(share, budget.tokens)]
        if len(full := slots[s.scheduled[slots] >= s.room[slots]]):
            for seq in s.seqs[full].tolist():
                if seq.tables:
                    self._grow(budget, seq)
            slots = slots[s.scheduled[slots] < s.room[slots]]

        chunks = np.zeros((COLUMNS, len(slots)), np.int32)
        chunks[SLOT], chunks[START], chunks[COUNT], chunks[SAMPLES] = slots, s.scheduled[slots], 1, 1
        spare = budget.tokens - len(slots)
        drafts: dict[Sequence, Draft] = {}
        if chains:
            budget.chain = self._drafter.chain(s.seqs[slots].tolist(), spare)
            chunks[DRAFTS] = budget.chain.counts if budget.chain else 0
        elif speculate and (drafts := self._drafter.draft(s.seqs[slots].tolist(), spare, s.extend_for_guesses)):
            chunks[DRAFTS] = [len(drafts[seq].tokens) if seq in drafts else 0 for seq in s.seqs[slots]]
        if drafts or budget.chain:
            chunks[COUNT] += chunks[DRAFTS]
            budget.tokens -= int(chunks[DRAFTS].sum())
        s.scheduled[slots] += chunks[COUNT]
        budget.tokens -= len(slots)
        return chunks, drafts

    def _with_pending(self, slots: np.ndarray, known: np.ndarray, speculate: bool, chains: bool) -> np.ndarray:
        """The tokens that a step may take for known. Drafts that the host makes need all before them."""
        draft, s = self._can.draft, self.slots
        runs_ahead = draft is not None and draft.runs_ahead
        if speculate and not (chains and runs_ahead):
            return known
        hoped = known + s.unconfirmed[slots] if runs_ahead else known
        return np.where(hoped < s.limit[slots] - 1, hoped + 1, known)

    def _batches(self, decodes: int) -> int:
        """A batch for each stage. Spare ones keep the stages busy through delays, once small batches cost no more."""
        can = self._can
        return can.stages if can.pending_tokens else min(max(decodes // (2 * can.free_rows), can.stages), can.depth)

    def _let_short_prompts_pass(self, budget: _Budget, prefills: list[Sequence]) -> list[Sequence]:
        """While a long prompt is read, half of each step is for far shorter ones behind it. Gives the others."""
        if not (prefills and self._can.chunking and self._unread(prefills[0]) > budget.tokens):
            return prefills
        first = prefills[0]
        self._admit(budget, first.priority)
        if not self._has_room(budget, first):
            return prefills
        prefills = prefills + self._admit(budget, first.priority + 1, early=PROMPTS_AT_ONCE - len(prefills))
        short = [
            seq for seq in prefills if seq.priority == first.priority and 2 * self._unread(seq) <= self._unread(first)
        ]
        kept = (budget.tokens + 1) // 2
        budget.tokens, budget.prefills = budget.tokens - kept, budget.prefills - 1
        for seq in sorted(short, key=self._unread):
            self._prefill(budget, seq)
        budget.tokens, budget.prefills = budget.tokens + kept, budget.prefills + 1
        return [seq for seq in prefills if seq not in short]

    def _unread(self, seq: Sequence) -> int:
        return len(seq.tokens) - int(self.slots.scheduled[seq.slot]) if seq.tables else 0

    def _prefill(self, budget: _Budget, seq: Sequence) -> None:
        if not (seq.tables and self._has_room(budget, seq)):  # a decode may have preempted it
            return
        start, length = int(self.slots.scheduled[seq.slot]), len(seq.tokens)
        count = min(length - start, budget.tokens) if self._can.chunking else length - start
        for gate in self.gates:
            count = gate.runnable(seq, start, count)
        while count and not self.slots.extend(seq, end := self._chunk_end(seq, start + count)):
            count //= 2
        if count:
            self.slots.scheduled[seq.slot], count = end, end - start
            scored = 0 if seq.prompt_scores is None else min(end, length - 1) - start
            budget.chunks.append((seq.slot, start, count, 0, scored, length <= end < seq.limit, 0))
            budget.first = budget.first or seq
            budget.prefills -= 1
            budget.tokens -= count

    def _has_room(self, budget: _Budget, seq: Sequence) -> bool:
        if budget.tokens <= 0 or budget.prefills <= 0:
            return False
        if budget.first and budget.first.deserves_more_than(
            seq
        ):  # so that this prompt does not lengthen that one's step
            return False
        # Without chunking, a prompt beyond the whole budget runs as the only prompt of its step.
        return self._can.chunking or not budget.chunks or len(seq.tokens) <= budget.tokens

    def _admit(self, budget: _Budget, below: float, early: int | None = None) -> list[Sequence]:
        """Start waiting sequences whose priority is below the given one, for as long as they fit, and give them.

        With `early`, only so many are looked at, and they get no chunk yet.
        """
        started: list[Sequence] = []
        twins: list[Sequence] = []
        computing = None
        while (seq := self._first_waiting()) and seq.priority < below and self._has_room(budget, seq):
            if early is not None and len(started) + len(twins) >= early:
                break
            cached = self._place(seq, len(twins))
            self._full = cached is None
            if cached is None:
                self._queue.give_back(self)
                break
            if seq.owner is self:
                self.waiting.remove(seq)
            elif not self._queue.claim(seq, self):
                continue
            if computing is None:
                s, order = self.slots, self._running_slots()
                order = order[s.computed[order] < s.prompt_length[order]]
                computing = set(map(self.pool.next_hash, s.seqs[order], s.computed[order].tolist()))
            if seq.abort:
                self._finish(seq, EngineOutput(error=seq.abort))
            elif any(gate.holds(seq) for gate in self.gates):
                self.parked.add(seq)
            elif self._caches(seq) and (wanted := self.pool.next_hash(seq, cached)) and wanted in computing:
                twins.append(seq)  # another sequence is computing the same tokens: a step later they are in the cache
            else:
                self._start(seq, cached)
                computing.add(self.pool.next_hash(seq, cached))
                started.append(seq)
                if early is None:
                    self._prefill(budget, seq)
        if twins:
            self.waiting = sorted(self.waiting + twins)
        return started

    def _first_waiting(self) -> Sequence | None:
        if not self._admits:  # all that it has claimed go on, since one may hold what another waits for at a gate
            return self.waiting[0] if self.waiting and self._runs else None
        own, queued = self.waiting if self._queue.shares.several else self.waiting[:1], self._queue.first(self)
        return min([*own, queued] if queued else own, key=rank) if own else queued

    def _victim(self) -> Sequence:
        return victim_among(self.running) if self._queue.shares.several else self.running[-1]

    def _place(self, seq: Sequence, promised: int = 0) -> int | None:
        """The sequence's cached tokens, or None if there is no room for it."""
        if len(self.running) + promised >= self._config.max_num_seqs:
            return None
        if seq.limit - 1 > self.pool.capacity:  # the cache came back smaller from a restart
            seq.abort = RequestError(ErrorKind.UNAVAILABLE, "the KV cache is now too small for this request")
            return 0
        cached = self.pool.lookup(seq)
        return cached if self.pool.fits(seq, cached) else None

    def _start(self, seq: Sequence, cached: int) -> None:
        first = not seq.started
        self._queue.start(seq, self)
        self.pool.assign(seq, cached)
        self.slots.assign(seq, cached)
        bisect.insort(self.running, seq)
        self._order = None
        seq.share.running.add(seq)
        if first:
            seq.cached_tokens, seq.outbox.scheduled_at = cached, time.monotonic()
            seq.share.served += (seq.prompt_length - cached) / seq.share.weight
            self._totals.prompt_tokens += seq.prompt_length
            self._totals.cached_tokens += cached

    def _make_way(self, budget: _Budget) -> None:
        """Preempt for a waiting sequence that outranks the running ones in its way."""
        seq = self._first_waiting()
        while seq and self.running and seq.outranks(self._victim()) and self._place(seq) is None:
            self._preempt(budget)

    def _grow_prompts(self, budget: _Budget) -> None:
        """Prompts take the pages of bounded groups as they go. They preempt now, before the step has any chunk."""
        s, order = self.slots, self._running_slots()
        for seq in s.seqs[order[self._reading(order)]].tolist():
            if seq.tables:
                self._grow(budget, seq)

    def _grow(self, budget: _Budget, seq: Sequence) -> None:
        """Find pages for the sequence's next token, from less urgent ones if need be. The least urgent waits."""
        end = self._chunk_end(seq, int(self.slots.scheduled[seq.slot]) + 1)
        while not self.slots.extend(seq, end) and self._victim() is not seq:
            self._preempt(budget)

    def _chunk_end(self, seq: Sequence, end: int) -> int:
        for gate in self.gates:
            end = gate.chunk_end(seq, end)
        return end

    def _preempt(self, budget: _Budget) -> None:
        """The least urgent sequence leaves its blocks in the cache, and resumes from those that are still there."""
        seq = self._victim()
        if self._can.prefix_reuse:
            self.pool.publish(seq, int(self.slots.computed[seq.slot]))
        self._release(seq, swap=budget.swaps > 0)
        budget.swaps -= 1
        bisect.insort(self.waiting, seq)
        self._totals.preemptions += 1
        seq.outbox.preemptions += 1

    def _end(self, seq: Sequence, output: EngineOutput) -> None:
        if seq.tables:
            self._release(seq)
            self._full = False
        else:
            (self.parked if seq in self.parked else self.waiting).remove(seq)
        self._finish(seq, output)

    def _finish(self, seq: Sequence, output: EngineOutput) -> None:
        for gate in self.gates:
            gate.ended(seq, output)
        self._drafter.forget(seq)
        self._queue.end(seq, output)

    def _release(self, seq: Sequence, swap: bool = True) -> None:
        self.running.remove(seq)
        seq.share.running.discard(seq)
        self._order = None
        self.pool.release(seq, swap)
        self.slots.release(seq)
