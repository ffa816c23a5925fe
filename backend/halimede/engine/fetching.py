"""What the gates share that bring pages from elsewhere. To a scheduler, those are a prefix hit that arrives later."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from halimede.engine.blocks import Place
from halimede.engine.gate import Gate
from halimede.engine.scheduler import Scheduler
from halimede.engine.sequence import Sequence
from halimede.engine.swap import Key
from halimede.protocol.request import EngineStats
from halimede.protocol.step import Executor


class FetchingGate(Gate):
    def __init__(self, scheduler: Scheduler, executor: Executor, totals: EngineStats) -> None:
        self._scheduler, self._pool, self._executor, self._totals = scheduler, scheduler.pool, executor, totals
        self._posted: deque[Callable[[], None]] = deque()

    def _post(self, work: Callable[..., None], *arguments: Any) -> None:
        """Has the scheduler's thread do this, before its next step."""
        self._posted.append(partial(work, *arguments))
        self._scheduler.wake()

    def _run_posted(self) -> None:
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def _lend(self, seq: Sequence, position: int) -> tuple[dict[Place, int], dict[Place, Key]]:
        """As `BlockPool.lend`, but a page in swap space is not missing."""
        pinned, missing = self._pool.lend(seq, position)
        return pinned, {place: key for place, key in missing.items() if key not in self._pool.host}

    def _has_room(self, missing: dict[Place, Key]) -> bool:
        return sum(self._pool.groups[group].width for group, _ in missing) <= self._pool.available
