"""On PYTHONPATH, this stops every kernel: each token is the same, and a step takes HALIMEDE_STAND_IN seconds."""

import os
import time
from typing import Any


def _stand_in(seconds: float) -> None:
    from halimede.kernels.cpu.pool import Pool
    from halimede.kernels.cpu.sampler import Sampler
    from halimede.runner.batch import BatchWriter

    make, write = Sampler.__init__, BatchWriter.write

    def make_filled(sampler: Any, *arguments: Any) -> None:
        make(sampler, *arguments)
        sampler._tokens[:] = 260

    def write_slowly(*arguments: Any) -> None:
        write(*arguments)
        time.sleep(seconds)

    Pool.run = lambda *_: None  # type: ignore[method-assign]
    Sampler.__init__ = make_filled  # type: ignore[method-assign, assignment]
    if seconds:
        BatchWriter.write = write_slowly  # type: ignore[method-assign, assignment]


if "HALIMEDE_STAND_IN" in os.environ:
    _stand_in(float(os.environ["HALIMEDE_STAND_IN"]))
