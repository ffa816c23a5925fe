"""What a sequence may have to wait for before it starts, without holding up a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from halimede.engine.sequence import Sequence
from halimede.protocol.request import EngineOutput
from halimede.protocol.step import JobDone


class Gate(ABC):
    """It serves one scheduler, on that scheduler's thread. Its own threads call `Scheduler.wake` to get a `poll`."""

    @abstractmethod
    def holds(self, seq: Sequence) -> bool:
        """Whether this sequence must wait. If so, it is parked until `poll` names it, and is then asked about again."""

    @abstractmethod
    def poll(self) -> list[Sequence]:
        """Called between steps. Gives the parked sequences that may go on. Some may have been ended meanwhile."""

    def ended(self, seq: Sequence, output: EngineOutput) -> None:  # noqa: B027
        """The sequence has given its pages back, and this final output is about to go out."""

    def close(self) -> None:  # noqa: B027
        """The scheduler runs no more."""


def wait_for(begin: Callable[[JobDone], None]) -> tuple[str | None, list[Any]]:
    """The outcome of a job on the ranks."""
    outcome: Future[tuple[str | None, list[Any]]] = Future()
    begin(lambda error, results: outcome.set_result((error, results)))
    return outcome.result()
