"""Decides what one replica runs in each step. One token budget is spent catching jobs up, the most urgent first."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from halimede.config.engine import EngineConfig
from halimede.engine.blocks import BlockPool, Hit
from halimede.engine.chunks import batch_media, make_chunk, take_result
from halimede.engine.drafts import Drafter
from halimede.engine.images import EncoderCache
from halimede.engine.job import Job
from halimede.engine.queue import JobQueue
from halimede.protocol.errors import ErrorKind, RequestError
from halimede.protocol.request import EngineStats, Output
from halimede.protocol.step import ChunkResult, Executor, StepPlan

LOAD_IN_TOKENS = 64  # between replicas, one more running job weighs as much as this many cached tokens


@dataclass(slots=True)
class Step:
    plan: StepPlan
    budget: int
    prefills: int  # jobs that may still read their prompt in this step
    swaps: int  # victims that may still move to host space
    jobs: list[Job] = field(default_factory=list)  # one per chunk


class Scheduler:
    def __init__(self, config: EngineConfig, executor: Executor, queue: JobQueue, totals: EngineStats) -> None:
        can = executor.capabilities
        self.images = EncoderCache(executor, config.step_timeout)
        self.footprint = executor.footprint
        self.pool = BlockPool(can.num_blocks, config.block_size, can.host_blocks)
        self.running: list[Job] = []  # sorted, like `waiting`, the most urgent first
        self.waiting: list[Job] = []  # claimed from the queue and holding no blocks, mostly after preemption
        self._config = config
        self._can = can
        self._queue = queue
        self._totals = totals
        self._drafter = Drafter(config.speculative_tokens if can.speculation else 0, can.free_rows)
        self._released: list[int] = []
        self._steps = 0
        self._full = False  # the last job that it looked at did not fit

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        config = self._config
        swaps = len(self.running) if config.max_swaps_per_step is None else config.max_swaps_per_step
        budget = -(-config.max_num_batched_tokens // self._can.stages)  # a pipeline's batches share it
        step = Step(StepPlan([]), budget, config.max_num_prefills or config.max_num_seqs, swaps)
        for job in [job for job in self.running + self.waiting if job.abort]:
            self._end(job, Output(error=job.abort))
        self._make_way(step)
        self.images.trim()

        # Streams go first, so a long prompt delays them by one chunk at a time.
        readers = [job for job in self.running if job.scheduled < max(job.prompt_length, len(job.tokens) - 1)]
        self._decode(step, readers)
        for job in readers:
            self._admit(step, job.priority)
            if job.blocks:
                self._read(step, job)
        self._admit(step, math.inf)

        self.pool.host.flush(step.plan)
        if not (step.jobs or step.plan.swap_out or step.plan.swap_in):  # a job that waits for an image may need copies
            return None
        step.plan.released, self._released = self._released, []
        step.plan.media = self.images.by_key(batch_media(step.jobs, step.plan.chunks))
        self._steps += 1
        self._totals.steps += 1
        return step

    def update(self, step: Step, results: list[ChunkResult]) -> None:
        """Take the results of the oldest step in flight."""
        totals, block_size = self._totals, self.pool.block_size
        for job, chunk, result in zip(step.jobs, step.plan.chunks, results, strict=True):
            if chunk.blocks is not job.blocks or job.abort or job.ended:  # it was preempted or stopped meanwhile
                continue
            try:
                output = take_result(job, chunk, result)
            except RequestError as error:
                self._end(job, Output(error=error))
                continue
            if self._caches(job) and job.computed // block_size > len(job.prefixes):
                self.pool.publish(job)
            if output is None:
                continue
            totals.generated_tokens += len(output.tokens)
            if chunk.drafts:
                totals.drafted_tokens += chunk.drafts
                totals.accepted_tokens += len(output.tokens) - 1
            if output.finish is None:
                job.send(output)
            else:
                self._end(job, output)

    def bid(self, job: Job, ahead: int) -> tuple[bool, int]:
        """Whether this replica is full, then its load less what it has cached of `job`. Any thread may ask."""
        load = len(self.running) + len(self.waiting) + ahead
        full = load >= self._config.max_num_seqs or (self._full and load > 0)
        return full, load * LOAD_IN_TOKENS - len(self.pool.lookup(job)) * self.pool.block_size

    def _caches(self, job: Job) -> bool:
        return job.shares_blocks and self._can.prefix_reuse

    def _decode(self, step: Step, readers: list[Job]) -> None:
        streams = [job for job in self.running if job not in readers] if readers else self.running
        share = -(-len(streams) // self._batches(len(streams)))
        speculate = not readers and self._drafter.pays(share)
        overlap = self._can.pending_tokens and not speculate
        jobs = [job for job in streams if job.scheduled < len(job.tokens) or (overlap and self._may_run_ahead(job))]
        del jobs[min(share, step.budget) :]
        drafts = self._drafter.draft(jobs, step.budget - len(jobs)) if speculate else {}

        block_size = self.pool.block_size
        for job in jobs:
            if job.blocks and (job.scheduled < len(job.blocks) * block_size or self._grow(step, job)):
                guesses = drafts.get(job, ())
                if guesses and not self.pool.grow(job, job.scheduled + 1 + len(guesses)):
                    guesses = ()
                self._add(step, job, 1, guesses)

    def _batches(self, streams: int) -> int:
        """A batch for each stage. Spare ones keep the stages busy through delays, once small batches cost no more."""
        can = self._can
        return can.stages if can.pending_tokens else min(max(streams // (2 * can.free_rows), can.stages), can.depth)

    def _may_run_ahead(self, job: Job) -> bool:
        """Whether the job can be given the token that the step in flight is drawing."""
        drawing = job.scheduled == len(job.tokens) < job.limit - 1 and job.last_step == self._steps - 1
        return drawing and not job.uses_history and job.constraint is None

    def _read(self, step: Step, job: Job) -> None:
        if self._has_room(step, job):
            left = len(job.tokens) - job.scheduled
            if count := self.images.runnable(job, min(left, step.budget) if self._can.chunking else left):
                step.prefills -= 1
                self._add(step, job, count)

    def _has_room(self, step: Step, job: Job) -> bool:
        if step.budget <= 0 or step.prefills <= 0:
            return False
        # Without chunking, a prompt beyond the whole budget runs as the only prompt of its step.
        alone = step.prefills == (self._config.max_num_prefills or self._config.max_num_seqs)
        return self._can.chunking or alone or len(job.tokens) <= step.budget

    def _add(self, step: Step, job: Job, count: int, drafts: Sequence[int] = ()) -> None:
        step.plan.chunks.append(make_chunk(job, count, drafts))
        step.jobs.append(job)
        step.budget -= count + len(drafts)
        job.scheduled += count + len(drafts)
        job.last_step = self._steps

    def _admit(self, step: Step, below: float) -> None:
        """Start waiting jobs whose priority is below the given one, for as long as they fit."""
        twins: list[Job] = []
        computing = None
        while (job := self._first_waiting()) and job.priority < below and self._has_room(step, job):
            hits = self._place(job, len(twins))
            self._full = hits is None
            if hits is None:
                self._queue.give_back(self)
                break
            if job.owner is self:
                self.waiting.remove(job)
            elif not self._queue.claim(job, self):
                continue
            if computing is None:
                computing = {self.pool.next_key(one) for one in self.running if one.computed < one.prompt_length}
            if job.abort:
                self._drafter.forget(job)
                self._queue.end(job, Output(error=job.abort))
            elif self._caches(job) and self.pool.key_after(job, hits) in computing:
                twins.append(job)  # another job is computing the same tokens: a step later they are in the cache
            else:
                self._start(job, hits)
                computing.add(self.pool.next_key(job))
                self._read(step, job)
        if twins:
            self.waiting = sorted(self.waiting + twins)

    def _first_waiting(self) -> Job | None:
        job = self._queue.first(self)
        return self.waiting[0] if self.waiting and (job is None or self.waiting[0] < job) else job

    def _place(self, job: Job, promised: int = 0) -> list[Hit] | None:
        """The job's cached blocks, or None if there is no room for it."""
        if len(self.running) + promised >= self._config.max_num_seqs:
            return None
        if job.limit - 1 > self.pool.size * self.pool.block_size:  # the cache came back smaller from a restart
            job.abort = RequestError(ErrorKind.UNAVAILABLE, "the KV cache is now too small for this request")
            return []
        hits = self.pool.lookup(job)
        return hits if self.pool.fits(job, hits) else None

    def _start(self, job: Job, hits: list[Hit]) -> None:
        first = not job.started
        self._queue.start(job, self)
        self.pool.assign(job, hits)
        bisect.insort(self.running, job)
        if first:
            job.cached_tokens = job.computed
            self._totals.prompt_tokens += job.prompt_length
            self._totals.cached_tokens += job.computed

    def _make_way(self, step: Step) -> None:
        """Preempt for a waiting job that outranks the running ones in its way."""
        job = self._first_waiting()
        while job and self.running and job.outranks(self.running[-1]) and self._place(job) is None:
            self._preempt(step)

    def _grow(self, step: Step, job: Job) -> bool:
        """Find a block for the job's next token, from less urgent jobs if need be. The least urgent one waits."""
        while not self.pool.grow(job, job.scheduled + 1):
            if self.running[-1] is job:
                return False
            self._preempt(step)
        return True

    def _preempt(self, step: Step) -> None:
        """The least urgent job leaves its blocks in the cache, and resumes from those that are still there."""
        job = self.running.pop()
        if self._can.prefix_reuse:
            self.pool.publish(job)
        self.pool.release(job, swap=step.swaps > 0)
        step.swaps -= 1
        bisect.insort(self.waiting, job)
        self._released.append(job.id)
        self._totals.preemptions += 1

    def _end(self, job: Job, output: Output) -> None:
        if job.blocks:
            self.running.remove(job)
            self._full = False
            self.pool.release(job)
            self._released.append(job.id)
        else:
            self.waiting.remove(job)
        self._drafter.forget(job)
        self._queue.end(job, output)
