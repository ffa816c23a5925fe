"""What the tuner asks of a worker, and what it hears back."""

from msgspec import Struct

from halimede.kernels.gpu.choice import AnyCase, Size
from halimede.runner.tuning.outcomes import Outcome


class Attempt(Struct, frozen=True):
    case: AnyCase
    size: Size
    rows: int
    name: str  # of the candidate
    timed: bool = False  # otherwise it is checked


class AttemptResult(Struct):
    outcome: Outcome | None  # None if it could not be tried, which is not the candidate's fault
    note: str = ""  # why not
    spoilt: bool = False  # the worker can do no more
