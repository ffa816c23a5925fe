"""A step is one function, from a plan to its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from halimede.protocol.step import Masks, StepPlan, StepResult
from halimede.runner.model import CompiledModel, Model

Wait = Callable[[], StepResult]


class Step(ABC):
    """It holds the state that plans change."""

    def __init__(self, model: Model, compiled: CompiledModel, slots: int) -> None:
        self.model, self.compiled, self.parallel = model, compiled, model.rank.parallel
        self.state = model.platform.state(slots, model.kernels.batch.groups)
        # On a device, the ranks of a lone stage share their tokens, so that the next step need not wait for the host.
        alone = self.parallel.pp_size == 1
        self._peers = model.rank.communicator if model.platform.queued and alone else None
        self.feeds_itself = alone and (self.parallel.tp_size == 1 or self._peers is not None)

    @abstractmethod
    def run(self, plan: StepPlan, masks: Masks | None = None) -> Wait:
        """On a CPU it runs the step. On an accelerator it only queues it, and the function returned is the one wait."""
