"""Decides what one replica runs in each step: one token budget goes to catching sequences up, in order of urgency."""

import bisect
import math
from dataclasses import dataclass, field

from halimede.config.engine import EngineConfig
from halimede.engine.blocks import BlockPool, Hit
from halimede.engine.chunks import batch_media, make_chunk, take_result
from halimede.engine.drafts import Drafter
from halimede.engine.images import EncoderCache
from halimede.engine.queue import RequestQueue
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.request import EngineOutput, EngineStats
from halimede.protocol.step import ChunkResult, Executor, StepPlan

LOAD_IN_TOKENS = 64  # between replicas, one more running sequence weighs as much as this many cached tokens


@dataclass(slots=True)
class Step:
    plan: StepPlan
    budget: int
    prefills: int  # sequences that may still read their prompt in this step
    swaps: int  # victims that may still move to host space
    seqs: list[Sequence] = field(default_factory=list)  # one per chunk


class Scheduler:
    def __init__(self, config: EngineConfig, executor: Executor, queue: RequestQueue, totals: EngineStats) -> None:
        can = executor.capabilities
        self.images = EncoderCache(executor, config.step_timeout)
        self.footprint = executor.footprint
        self.pool = BlockPool(can.num_blocks, config.block_size, can.host_blocks)
        self.running: list[Sequence] = []  # sorted, like `waiting`, the most urgent first
        self.waiting: list[Sequence] = []  # claimed from the queue and holding no blocks, mostly after preemption
        self._config = config
        self._can = can
        self._queue = queue
        self._totals = totals
        self._drafter = Drafter(config.speculative_tokens if can.speculation else 0, can.free_rows)
        self._released: list[int] = []
        self._steps = 0
        self._full = False  # the last sequence that it looked at did not fit

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        config = self._config
        swaps = len(self.running) if config.max_swaps_per_step is None else config.max_swaps_per_step
        budget = -(-config.max_num_batched_tokens // self._can.stages)  # a pipeline's batches share it
        step = Step(StepPlan([]), budget, config.max_num_prefills or config.max_num_seqs, swaps)
        for seq in [seq for seq in self.running + self.waiting if seq.abort]:
            self._end(seq, EngineOutput(error=seq.abort))
        self._make_way(step)
        self.images.trim()

        # Decodes go first, so a long prompt delays them by one chunk at a time.
        prefills = [seq for seq in self.running if seq.scheduled < max(seq.prompt_length, len(seq.tokens) - 1)]
        self._decode(step, prefills)
        for seq in prefills:
            self._admit(step, seq.priority)
            if seq.blocks:
                self._prefill(step, seq)
        self._admit(step, math.inf)

        self.pool.host.flush(step.plan)
        if not (
            step.seqs or step.plan.swap_out or step.plan.swap_in
        ):  # a sequence that waits for an image may need copies
            return None
        step.plan.released, self._released = self._released, []
        step.plan.media = self.images.by_key(batch_media(step.seqs, step.plan.chunks))
        self._steps += 1
        self._totals.steps += 1
        return step

    def update(self, step: Step, results: list[ChunkResult]) -> None:
        """Take the results of the oldest step in flight."""
        totals, block_size = self._totals, self.pool.block_size
        for seq, chunk, result in zip(step.seqs, step.plan.chunks, results, strict=True):
            if chunk.blocks is not seq.blocks or seq.abort or seq.ended:  # it was preempted or stopped meanwhile
                continue
            try:
                output = take_result(seq, chunk, result)
            except RequestError as error:
                self._end(seq, EngineOutput(error=error))
                continue
            if self._caches(seq) and seq.computed // block_size > len(seq.prefixes):
                self.pool.publish(seq)
            if output is None:
                continue
            totals.generated_tokens += len(output.tokens)
            if chunk.drafts:
                totals.drafted_tokens += chunk.drafts
                totals.accepted_tokens += len(output.tokens) - 1
            if output.finish is None:
                seq.send(output)
            else:
                self._end(seq, output)

    def bid(self, seq: Sequence, ahead: int) -> tuple[bool, int]:
        """Whether this replica is full, then its load less what it has cached of `seq`. Any thread may ask."""
        load = len(self.running) + len(self.waiting) + ahead
        full = load >= self._config.max_num_seqs or (self._full and load > 0)
        return full, load * LOAD_IN_TOKENS - len(self.pool.lookup(seq)) * self.pool.block_size

    def _caches(self, seq: Sequence) -> bool:
        return seq.shares_blocks and self._can.prefix_reuse

    def _decode(self, step: Step, prefills: list[Sequence]) -> None:
        decodes = [seq for seq in self.running if seq not in prefills] if prefills else self.running
        share = -(-len(decodes) // self._batches(len(decodes)))
        speculate = not prefills and self._drafter.pays(share)
        overlap = self._can.pending_tokens and not speculate
        seqs = [seq for seq in decodes if seq.scheduled < len(seq.tokens) or (overlap and self._may_run_ahead(seq))]
        del seqs[min(share, step.budget) :]
        drafts = self._drafter.draft(seqs, step.budget - len(seqs)) if speculate else {}

        block_size = self.pool.block_size
        for seq in seqs:
            if seq.blocks and (seq.scheduled < len(seq.blocks) * block_size or self._grow(step, seq)):
                draft_tokens = tuple(drafts.get(seq, ()))
                if draft_tokens and not self.pool.grow(seq, seq.scheduled + 1 + len(draft_tokens)):
                    draft_tokens = ()
                self._add(step, seq, 1, draft_tokens)

    def _batches(self, decodes: int) -> int:
        """A batch for each stage. Spare ones keep the stages busy through delays, once small batches cost no more."""
        can = self._can
        return can.stages if can.pending_tokens else min(max(decodes // (2 * can.free_rows), can.stages), can.depth)

    def _may_run_ahead(self, seq: Sequence) -> bool:
        """Whether the sequence can be given the token that the step in flight is drawing."""
        drawing = seq.scheduled == len(seq.tokens) < seq.limit - 1 and seq.last_step == self._steps - 1
        return drawing and not seq.uses_history and seq.constraint is None

    def _prefill(self, step: Step, seq: Sequence) -> None:
        if self._has_room(step, seq):
            left = len(seq.tokens) - seq.scheduled
            if count := self.images.runnable(seq, min(left, step.budget) if self._can.chunking else left):
                step.prefills -= 1
                self._add(step, seq, count)

    def _has_room(self, step: Step, seq: Sequence) -> bool:
        if step.budget <= 0 or step.prefills <= 0:
            return False
        # Without chunking, a prompt beyond the whole budget runs as the only prompt of its step.
        alone = step.prefills == (self._config.max_num_prefills or self._config.max_num_seqs)
        return self._can.chunking or alone or len(seq.tokens) <= step.budget

    def _add(self, step: Step, seq: Sequence, count: int, drafts: tuple[int, ...] = ()) -> None:
        step.plan.chunks.append(make_chunk(seq, count, drafts))
        step.seqs.append(seq)
        step.budget -= count + len(drafts)
        seq.scheduled += count + len(drafts)
        seq.last_step = self._steps

    def _admit(self, step: Step, below: float) -> None:
        """Start waiting sequences whose priority is below the given one, for as long as they fit."""
        twins: list[Sequence] = []
        computing = None
        while (seq := self._first_waiting()) and seq.priority < below and self._has_room(step, seq):
            hits = self._place(seq, len(twins))
            self._full = hits is None
            if hits is None:
                self._queue.give_back(self)
                break
            if seq.owner is self:
                self.waiting.remove(seq)
            elif not self._queue.claim(seq, self):
                continue
            if computing is None:
                computing = {self.pool.next_key(one) for one in self.running if one.computed < one.prompt_length}
            if seq.abort:
                self._drafter.forget(seq)
                self._queue.end(seq, EngineOutput(error=seq.abort))
            elif self._caches(seq) and self.pool.key_after(seq, hits) in computing:
                twins.append(seq)  # another sequence is computing the same tokens: a step later they are in the cache
            else:
                self._start(seq, hits)
                computing.add(self.pool.next_key(seq))
                self._prefill(step, seq)
        if twins:
            self.waiting = sorted(self.waiting + twins)

    def _first_waiting(self) -> Sequence | None:
        seq = self._queue.first(self)
        return self.waiting[0] if self.waiting and (seq is None or self.waiting[0] < seq) else seq

    def _place(self, seq: Sequence, promised: int = 0) -> list[Hit] | None:
        """The sequence's cached blocks, or None if there is no room for it."""
        if len(self.running) + promised >= self._config.max_num_seqs:
            return None
        if seq.limit - 1 > self.pool.size * self.pool.block_size:  # the cache came back smaller from a restart
            seq.abort = RequestError(ErrorKind.UNAVAILABLE, "the KV cache is now too small for this request")
            return []
        hits = self.pool.lookup(seq)
        return hits if self.pool.fits(seq, hits) else None

    def _start(self, seq: Sequence, hits: list[Hit]) -> None:
        first = not seq.started
        self._queue.start(seq, self)
        self.pool.assign(seq, hits)
        bisect.insort(self.running, seq)
        if first:
            seq.cached_tokens = seq.computed
            self._totals.prompt_tokens += seq.prompt_length
            self._totals.cached_tokens += seq.computed

    def _make_way(self, step: Step) -> None:
        """Preempt for a waiting sequence that outranks the running ones in its way."""
        seq = self._first_waiting()
        while seq and self.running and seq.outranks(self.running[-1]) and self._place(seq) is None:
            self._preempt(step)

    def _grow(self, step: Step, seq: Sequence) -> bool:
        """Find a block for the sequence's next token, from less urgent ones if need be. The least urgent waits."""
        while not self.pool.grow(seq, seq.scheduled + 1):
            if self.running[-1] is seq:
                return False
            self._preempt(step)
        return True

    def _preempt(self, step: Step) -> None:
        """The least urgent sequence leaves its blocks in the cache, and resumes from those that are still there."""
        seq = self.running.pop()
        if self._can.prefix_reuse:
            self.pool.publish(seq)
        self.pool.release(seq, swap=step.swaps > 0)
        step.swaps -= 1
        bisect.insort(self.waiting, seq)
        self._released.append(seq.id)
        self._totals.preemptions += 1

    def _end(self, seq: Sequence, output: EngineOutput) -> None:
        if seq.blocks:
            self.running.remove(seq)
            self._full = False
            self.pool.release(seq)
            self._released.append(seq.id)
        else:
            self.waiting.remove(seq)
        self._drafter.forget(seq)
        self._queue.end(seq, output)
