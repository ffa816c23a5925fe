"""Keeps an executor supplied with steps: the next is queued while the last still runs, as deep as it allows."""

from collections import deque

from halimede.engine.chunks import Step, fill_masks
from halimede.engine.scheduler import Scheduler
from halimede.protocol.step import Executor


class StepLoop:
    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler, self._executor = scheduler, executor
        self._flying: deque[Step] = deque()

    def turn(self) -> bool:
        """Submit what can be, and take the oldest result. False if nothing was in flight."""
        executor, flying = self._executor, self._flying
        while len(flying) < executor.capabilities.depth and (step := self._scheduler.schedule()):
            executor.submit(step.plan)
            flying.append(step)
            if step.plan.masked:  # the model is running meanwhile
                while step.ahead and len(flying) > 1:
                    self._collect()
                executor.constrain(fill_masks(step))
                if step.ahead:
                    return True
        if not flying:
            return False
        self._collect()
        return True

    def _collect(self) -> None:
        self._scheduler.update(self._flying.popleft(), self._executor.collect())
