"""The cache tiers, as a scheduler sees them.

A sequence is parked while the ranks look for its pages, and again while they fetch them. When it has ended, its pages
stay pinned until the ranks have stored them.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from loguru import logger

from halimede.engine.blocks import Place
from halimede.engine.fetching import FetchingGate
from halimede.engine.scheduler import Scheduler
from halimede.engine.sequence import Sequence
from halimede.engine.swap import Key
from halimede.protocol.jobs import FetchPages, FindPages, Job, Page, PageCosts, StorePages
from halimede.protocol.request import EngineOutput, EngineStats
from halimede.protocol.step import Executor

LEAST_TOKENS = 64  # fewer are not worth the wait for a look
LOOK_SECONDS, FETCH_SECONDS = 2.0, 30.0  # after which a sequence goes on without its pages
_STORING_SHARE = 4  # a store is left out while one block in so many is pinned for earlier ones


class OffloadGate(FetchingGate):
    def __init__(self, scheduler: Scheduler, executor: Executor, totals: EngineStats) -> None:
        super().__init__(scheduler, executor, totals)
        self._usable = executor.capabilities.prefix_reuse
        self._deadlines: dict[Sequence, float] = {}  # of those that are parked
        self._found: dict[Sequence, dict[Key, float]] = {}  # once it has been looked for: each page's seconds
        self._arriving: dict[Key, list[Sequence]] = {}  # with the sequences that wait for that fetch
        self._storing = 0  # blocks

    @property
    def busy(self) -> bool:
        return self._storing > 0

    def holds(self, seq: Sequence) -> bool:
        if not self._usable or seq.prompt_scores is not None or seq.transfer:
            return False
        if self._pool.resume_point(len(seq.tokens)) - self._pool.lookup(seq) < LEAST_TOKENS:
            return False
        if seq in self._found:
            return self._fetch(seq)
        keys, self._found[seq] = self._pool.lacking(seq), {}
        self._deadlines[seq] = time.monotonic() + LOOK_SECONDS
        self._begin(FindPages(list(map(_name, keys))), partial(self._looked, seq, keys))
        return True

    def poll(self) -> list[Sequence]:
        self._run_posted()
        now = time.monotonic()
        freed = [seq for seq, deadline in self._deadlines.items() if deadline <= now]
        for seq in freed:
            if self._deadlines.pop(seq):  # it waited in vain
                self._found[seq] = {}
        return freed

    def ended(self, seq: Sequence, output: EngineOutput) -> None:
        self._found.pop(seq, None)
        self._deadlines.pop(seq, None)
        pool = self._pool
        if not self._usable or seq.published < LEAST_TOKENS or self._storing > pool.size // _STORING_SHARE:
            return
        # A window or a recurrent state must be had at the prompt's end, for the same prompt, and at the reply's.
        ends = {pool.resume_point(min(seq.prompt_length, seq.published + 1)), pool.resume_point(seq.published + 1)}
        lent = [pool.lend(seq, end)[0] for end in ends]
        places = {place: page for pinned in lent for place, page in pinned.items()}
        pages = [Page(_name(pool.key_of(places[place])), pool.blocks_of(places[place])) for place in sorted(places)]
        blocks = sum(len(page.blocks) for page in pages)
        self._storing += blocks
        self._begin(StorePages(pages), partial(self._stored, lent, blocks))

    def _begin(self, job: Job[Any], then: Callable[[list[Any]], None]) -> None:
        """`then` gets each rank's result on the scheduler's thread, or none if the job failed."""

        def done(error: str | None, results: list[Any]) -> None:
            if error:
                logger.warning("A cache tier failed, so some tokens will be computed again: {}", error)
            self._post(then, results)

        self._executor.begin(job, done)

    def _free(self, seq: Sequence) -> None:
        if seq in self._deadlines:
            self._deadlines[seq] = 0

    def _looked(self, seq: Sequence, keys: list[Key], ranks: list[PageCosts]) -> None:
        if seq in self._deadlines:
            for key, *costs in zip(keys, *(rank.seconds for rank in ranks), strict=True):
                if costs and None not in costs:
                    self._found[seq][key] = max(costs) * self._pool.groups[key[0]].width
        self._free(seq)

    def _fetch(self, seq: Sequence) -> bool:
        """It is this sequence's turn, and it fits. False if nothing is worth fetching."""
        pool, found = self._pool, self._found[seq]
        cached, position = pool.lookup(seq), pool.lookup(seq, found)
        if position <= cached:
            return False
        pinned, missing = self._lend(seq, position)
        fits = self._has_room(missing)
        if shared := next((key for key in missing.values() if key in self._arriving), None):
            self._arriving[shared].append(seq)
        elif not (fits and self._pays(position - cached, sum(found[key] for key in missing.values()))):
            pool.give_back(pinned)
            return False
        self._deadlines[seq] = time.monotonic() + FETCH_SECONDS
        if shared:
            pool.give_back(pinned)
            return True
        self._found[seq] = {}
        self._arriving |= dict.fromkeys(missing.values(), waiting := [seq])
        pinned |= {place: pool.set_aside(place[0]) for place in missing}
        job = FetchPages([Page(_name(key), pool.blocks_of(pinned[place])) for place, key in missing.items()])
        # What the blocks held may first have to move to swap space, with the next plan.
        self._post(self._begin, job, partial(self._fetched, waiting, pinned, missing))
        return True

    def _pays(self, tokens: int, fetch_seconds: float) -> bool:
        """Until a prompt has been timed, it is taken to."""
        totals = self._totals
        return fetch_seconds * totals.prompt_step_tokens <= tokens * totals.prompt_step_seconds

    def _fetched(
        self, waiting: list[Sequence], pinned: dict[Place, int], missing: dict[Place, Key], counts: list[int]
    ) -> None:
        good = min(counts, default=0)
        for number, (place, key) in enumerate(missing.items()):
            del self._arriving[key]
            if number < good:
                self._pool.cache(key, pinned[place])
        self._pool.give_back(pinned)
        self._totals.fetched_pages += good
        self._totals.lost_pages += len(missing) - good
        for seq in waiting:
            self._free(seq)

    def _stored(self, lent: list[dict[Place, int]], blocks: int, counts: list[int]) -> None:
        for pinned in lent:
            self._pool.give_back(pinned)
        self._storing -= blocks
        self._totals.stored_pages += max(counts, default=0)


def _name(key: Key) -> bytes:
    return bytes([key[0]]) + key[1]
