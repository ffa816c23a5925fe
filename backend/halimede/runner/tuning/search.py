"""The order of the attempts. Each round checks one more candidate for every size, and then times those that passed.

So whenever time runs out, the likeliest candidates everywhere have had their turn.
"""

import queue
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from loguru import logger

from halimede.kernels.gpu.choice import Size
from halimede.kernels.gpu.selector import Selector
from halimede.runner.tuning.attempts import Attempt
from halimede.runner.tuning.needs import Need
from halimede.runner.tuning.outcomes import Outcome, Outcomes, choose
from halimede.runner.tuning.process import TuningProcess


class Search:
    def __init__(self, selector: Selector, needs: Sequence[Need], outcomes: dict[str, Outcomes]) -> None:
        """It adds to `outcomes`, which are by case."""
        self._outcomes = outcomes
        self._order = {
            need: {size: [each.name for each in selector.candidates(need.case, size)] for size in need.sizes}
            for need in needs
        }
        self._attempted: set[Attempt] = set()

    def choice(self, need: Need) -> dict[Size, str]:
        return choose(self._order[need], self._outcomes.get(str(need.case), {}), need.case.invariant)

    def outcome(self, need: Need, size: Size, name: str) -> Outcome:
        return self._outcomes.get(str(need.case), {}).get(str(size), {}).get(name, Outcome())

    def settled(self, need: Need) -> bool:
        """Whether all that is chosen for it has been checked."""
        outcomes = [self.outcome(need, size, name) for size, name in self.choice(need).items()]
        return all(outcome.bits or outcome.fault for outcome in outcomes)

    def run(self, needs: Sequence[Need], workers: Sequence[TuningProcess], deadline: float) -> None:
        """Workers check side by side, since compiling takes most of the time. Only one at a time is timed."""
        with ThreadPoolExecutor(len(workers)) as threads:
            while time.monotonic() < deadline:
                urgent = self._checks([need for need in needs if not self.settled(need)], only_unserved=True)
                checks = urgent or self._checks(needs, only_unserved=False)
                cases: queue.SimpleQueue[list[Attempt] | None] = queue.SimpleQueue()
                for _, attempts in groupby(checks, lambda attempt: attempt.case):
                    cases.put(list(attempts))
                for _ in workers:
                    cases.put(None)
                for job in [threads.submit(self._work, worker, cases, deadline) for worker in workers]:
                    job.result()
                timings = [] if urgent else self._timings(needs)
                for attempt in timings:
                    self._attempt(workers[0], attempt, deadline)
                if not (checks or timings):
                    return

    def _checks(self, needs: Sequence[Need], only_unserved: bool) -> list[Attempt]:
        found = []
        for need in needs:
            for size, names in self._order[need].items():
                outcomes = {name: self.outcome(need, size, name) for name in names}
                if only_unserved and any(outcome.bits for outcome in outcomes.values()):
                    continue
                waiting = [name for name, outcome in outcomes.items() if not (outcome.bits or outcome.fault)]
                attempts = [Attempt(need.case, size, need.sizes[size], name) for name in waiting]
                found += [attempt for attempt in attempts if attempt not in self._attempted][:1]
        return found

    def _timings(self, needs: Sequence[Need]) -> list[Attempt]:
        found = []
        for need in needs:
            for size, names in self._order[need].items():
                passed = {name: outcome for name in names if (outcome := self.outcome(need, size, name)).bits}
                untimed = [name for name, outcome in passed.items() if outcome.seconds is None and len(passed) > 1]
                found += [Attempt(need.case, size, need.sizes[size], name, timed=True) for name in untimed]
        return [attempt for attempt in found if attempt not in self._attempted]

    def _work(self, worker: TuningProcess, cases: "queue.SimpleQueue[list[Attempt] | None]", deadline: float) -> None:
        for attempts in iter(cases.get, None):
            for attempt in attempts:
                self._attempt(worker, attempt, deadline)

    def _attempt(self, worker: TuningProcess, attempt: Attempt, deadline: float) -> None:
        if time.monotonic() >= deadline:
            return
        self._attempted.add(attempt)
        result, label = worker.attempt(attempt, deadline), f"{attempt.name} for {attempt.case} at {attempt.size} rows"
        if result.note:
            logger.warning("Could not try the kernel {}: {}", label, result.note)
        if result.outcome is None:
            return
        known = self._outcomes.setdefault(str(attempt.case), {}).setdefault(str(attempt.size), {})
        if result.outcome.fault:
            logger.warning("Dropped the kernel {}: {}", label, result.outcome.fault)
        if attempt.timed and not result.outcome.fault:
            known[attempt.name].seconds = result.outcome.seconds
        else:
            known[attempt.name] = result.outcome
