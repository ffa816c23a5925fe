"""What a sequence may have to wait for before it starts or goes on, without holding up a step."""

from concurrent.futures import Future

from halimede.engine.chunks import ScheduledStep
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import LoadError
from halimede.protocol.jobs import Job, Result
from halimede.protocol.request import EngineOutput
from halimede.protocol.step import Executor


class Gate:
    """It serves one scheduler, on that scheduler's thread. Its own threads call `Scheduler.wake` to get a `poll`."""

    @property
    def busy(self) -> bool:
        """Whether it has pinned blocks that it will soon give back, or work that a shutdown should wait for."""
        return False

    def holds(self, seq: Sequence) -> bool:
        """Whether this sequence must wait. If so, it is parked until `poll` names it, and is then asked about again."""
        return False

    def poll(self) -> list[Sequence]:
        """Called between steps. Gives the parked sequences that may go on. Some may have been ended meanwhile."""
        return []

    def runnable(self, seq: Sequence, start: int, count: int) -> int:
        """How many of these tokens of a prompt may run now."""
        return count

    def chunk_end(self, seq: Sequence, end: int) -> int:
        """Where a chunk must run on to, if it cannot end here."""
        return end

    def complete(self, step: ScheduledStep) -> None:
        """Adds to a step what the executor needs of this gate."""

    def ended(self, seq: Sequence, output: EngineOutput) -> None:
        """The sequence has given its pages back, and this final output is about to go out."""

    def close(self) -> None:
        """The scheduler runs no more."""


def run_job(executor: Executor, job: Job[Result]) -> list[Result]:
    """Waits for each rank's result. Raises LoadError."""
    outcome: Future[tuple[str | None, list[Result]]] = Future()
    executor.begin(job, lambda error, results: outcome.set_result((error, results)))
    error, results = outcome.result()
    if error:
        raise LoadError(error)
    return results
