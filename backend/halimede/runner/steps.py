"""One step on one rank: the model gives logits, the sampler picks tokens, and they go back into their slots."""

from collections.abc import Callable

import numpy as np
import torch

from halimede.kernels.sampling import NOT_FINITE, POSITION, SamplerOutput
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.step import StepPlan, StepResult
from halimede.runner.model import Model
from halimede.runner.sampling import SamplingSettings

Wait = Callable[[], StepResult]
Sample = Callable[[np.ndarray | None], Wait]

_NO_TOKENS = np.zeros(0, np.int32)
_NONE_ALLOWED = "min_tokens and the output constraint together rule out every token"


class Stepper:
    """Holds the state that plans change."""

    def __init__(
        self, model: Model, slots: int, parallel: ParallelState, communicator: Communicator | None = None
    ) -> None:
        self.state = model.platform.state(slots, model.writer.batch.groups)
        self.settings = SamplingSettings(self.state, model.checkpoint.vocab_size)
        self._parallel = parallel
        # On a device, the ranks of a lone stage share their tokens, so that the next step need not wait for the host.
        self._peers = communicator if model.platform.queued and parallel.pp_size == 1 else None
        self.feeds_itself = parallel.pp_size == 1 and (parallel.tp_size == 1 or self._peers is not None)

    def apply(self, plan: StepPlan) -> None:
        self.state.apply(plan)
        if self._parallel.last:
            self.settings.apply(plan)

    def start(self, model: Model, plan: StepPlan) -> Sample:
        """Start the model's layers. The function returned takes the step's masks, if any, and starts the rest."""
        state, parallel, open_slots = self.state, self._parallel, len(self.state.open)
        rows = self.settings.rows(plan) if parallel.last and len(plan) else None
        logits = model.forward(plan, state, _NO_TOKENS if rows is None else rows.indices)

        def sample(masks: np.ndarray | None) -> Wait:
            if rows is None:
                return lambda: StepResult(_NO_TOKENS, open_slots=open_slots)
            model.writer.batch.greedy = rows.greedy
            if parallel.samples:
                rows.add_masks(masks, model.checkpoint.vocab_size)
            parts: list[SamplerOutput] = []
            first = 0
            for lot in logits:
                if parallel.samples:
                    parts.append(model.kernels.sample(lot, rows.sampling[first : first + len(lot)]))
                first += len(lot)
            if parts or self._peers:
                state.write_tokens(rows.targets, rows.sampling.table[:, POSITION], self._shared(parts, first))
            failures, overflow = model.failures, model.platform.overflow
            return lambda: _result(parts, failures, overflow, open_slots)

        return sample

    def _shared(self, parts: list[SamplerOutput], count: int) -> torch.Tensor:
        if parts:
            tokens = parts[0].tokens if len(parts) == 1 else torch.cat([part.tokens for part in parts])
        else:
            tokens = torch.zeros(count, dtype=torch.int32, device=self.state.device)
        if self._peers:  # as floats, which every collective adds, and which hold any id exactly
            self._peers.all_reduce(total := tokens.float()[None])
            return total[0].int()
        return tokens


def _result(parts: list[SamplerOutput], failures: dict[int, str], overflow: str, open_slots: int) -> StepResult:
    result = StepResult(_NO_TOKENS, open_slots=open_slots)
    for part in parts:
        tokens, logprobs = part.wait()
        result.logprobs |= {len(result.tokens) + row: scored for row, scored in logprobs.items()}
        result.tokens = np.concatenate([result.tokens, tokens])
    for row in failures:
        result.tokens[row] = NOT_FINITE
    for row in (result.tokens < 0).nonzero()[0].tolist():
        result.errors[row] = failures.get(row, overflow if result.tokens[row] == NOT_FINITE else _NONE_ALLOWED)
    return result
