"""A process that tries candidates, so that one which crashes, hangs or faults the device harms nothing else."""

import os
import signal
import sys
import warnings

import msgspec
import torch

from halimede.config.devices import find_devices
from halimede.config.host import end_with_parent
from halimede.kernels.gpu.card import CardProperties, find_card
from halimede.kernels.gpu.choice import KernelCase
from halimede.runner.tuning.attempts import Attempt, AttemptResult
from halimede.runner.tuning.outcomes import Outcome
from halimede.runner.tuning.timing import seconds_for
from halimede.runner.tuning.trials import Trial, make_trial


class Bench:
    """It keeps the latest case's inputs."""

    def __init__(self, device: torch.device, card: CardProperties) -> None:
        self._device, self._card = device, card
        self._trials: dict[KernelCase, Trial] = {}

    def attempt(self, attempt: Attempt) -> AttemptResult:
        begun = False
        try:
            if attempt.case not in self._trials:
                self._trials.clear()
                self._trials[attempt.case] = make_trial(attempt.case, self._device, self._card)
            trial, begun = self._trials[attempt.case], True
            outcome = self._try(trial, attempt)
        except Exception as error:  # whatever a compiler, a library or the driver raises
            self._trials.clear()
            cause = f"{type(error).__name__}: {str(error)[-300:]}"
            if not begun or "out of memory" in cause.lower():
                return AttemptResult(None, cause, self._spoilt())
            return AttemptResult(Outcome(fault=f"it failed with {cause}"), spoilt=self._spoilt())
        if outcome.fault:
            self._trials.clear()  # it may have written anywhere
        return AttemptResult(outcome)

    def _try(self, trial: Trial, attempt: Attempt) -> Outcome:
        trial.use(attempt.size, attempt.name)
        if attempt.timed:
            return Outcome(seconds=seconds_for(trial.workload(attempt.size, attempt.rows), self._device))
        torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new tensors with NaN
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                error, bits = trial.check(attempt.size, attempt.rows)
        finally:
            torch.use_deterministic_algorithms(False)
        if error <= 1:
            return Outcome(bits=bits)
        return Outcome(f"it is wrong, by {error:.3g} times the error allowed", wrong=True)

    def _spoilt(self) -> bool:
        try:
            torch.get_device_module(self._device).synchronize()
        except RuntimeError:
            return True
        return False


def main() -> None:
    """Its arguments are the `device` setting and an index. It says that it is ready with an empty line."""
    end_with_parent(signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print their own notes
    kind, _ = find_devices(sys.argv[1])
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, int(sys.argv[2]))
    torch.get_device_module(device).set_device(device)
    bench = Bench(device, find_card(device))
    torch.zeros(1, device=device)
    torch.use_deterministic_algorithms(False)  # its first call imports for seconds, which is no candidate's time
    answers.write(b"\n")
    for line in sys.stdin.buffer:
        answers.write(msgspec.json.encode(bench.attempt(msgspec.json.decode(line, type=Attempt))) + b"\n")


if __name__ == "__main__":
    main()
