"""Keeps an executor supplied with steps: the next is queued while the last still runs, as deep as it allows."""

from collections import deque
from functools import partial

import numpy as np

from halimede.engine.chunks import ScheduledStep, fill_masks
from halimede.engine.scheduler import Scheduler
from halimede.protocol.step import Executor


class StepLoop:
    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler, self._executor = scheduler, executor
        self._flying: deque[ScheduledStep] = deque()

    def turn(self) -> bool:
        """Submit what can be, and take the oldest result. False if nothing was in flight."""
        executor, flying = self._executor, self._flying
        while len(flying) < executor.capabilities.depth and (step := self._scheduler.schedule()):
            flying.append(step)
            executor.submit(step.plan, partial(self._masks, step))
            if step.ahead:
                return True
        if not flying:
            return False
        self._collect()
        return True

    def drain(self) -> None:
        while self._flying:
            self._collect()

    def _masks(self, step: ScheduledStep) -> np.ndarray:
        """The model is running meanwhile."""
        while step.ahead and len(self._flying) > 1:
            self._collect()
        return fill_masks(step)

    def _collect(self) -> None:
        self._scheduler.update(self._flying.popleft(), self._executor.collect())
