"""A draft model reads its target's slots and block tables, and has a cache of its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from halimede.kernels.ops import Ops
from halimede.kernels.sampling import INVERSE, TOP, UNIFORM, SamplingRows
from halimede.protocol.step import DraftTokens, StepPlan
from halimede.runner.model import CompiledModel, Model
from halimede.runner.step.sampling import Picks, StepRows
from halimede.runner.step.state import RunnerState

# The target draws the token that lies at the position's random number on its cumulative distribution. The draft's
# distribution is a little different, so it draws at several points around that number, and they vote.
_POINTS = np.array([0, -0.03, 0.03, -0.07, 0.07, -0.13, 0.13], np.float32)
_VOTERS = 8  # sequences that are sampled at a time
_ABSENT = -1e4  # the logit of a token that only the target has


class DraftModel:
    combine: Callable[[Ops[Any], list[Any]], Any] | None = None  # see `Taps`

    def __init__(self, model: Model) -> None:
        self.model = model

    def compile(self, target: Model, compiled_target: CompiledModel, blocks: int) -> "CompiledDraft":
        return CompiledDraft(self.model.compile(blocks), target)


class CompiledDraft:
    def __init__(self, compiled: CompiledModel, target: Model, token_ids: torch.Tensor | None = None) -> None:
        """`token_ids` are the target's, for each of the draft's logits, if it has fewer."""
        self._token_ids = token_ids
        self.compiled, self._sampler, self._samples = compiled, target.kernels.sampler, target.rank.parallel.samples
        self._vocab_size = target.checkpoint.vocab_size
        self._logits = target.kernels.buffer(_VOTERS * len(_POINTS), self._vocab_size)

    def observe(self, plan: StepPlan, state: RunnerState, hidden_states: Sequence[torch.Tensor]) -> None:
        """The target has run a step."""

    def logits(self, plan: StepPlan, state: RunnerState, picks: Picks) -> Iterator[torch.Tensor]:
        """For the token after each chunk, a few rows at a time."""
        return self.compiled.forward(plan, state, picks).logits

    def propose(self, plan: StepPlan, state: RunnerState, rows: StepRows, masks: np.ndarray | None) -> DraftTokens:
        """Each sequence is sampled with its own settings and random numbers, as the target will sample it."""
        found = DraftTokens([], [])
        if self._samples:
            rows.add_masks(masks, self._vocab_size)
        for logits, own in self._in_parts(plan, state, rows, _VOTERS):
            self._vote(logits, own, found)
        return found

    def draw(self, plan: StepPlan, state: RunnerState, rows: StepRows) -> list[torch.Tensor]:
        """The same with no vote. The tokens stay on the device."""
        rows.sampling.table[:, TOP] = -1
        parts = self._in_parts(plan, state, rows, len(self._logits))
        return [self._sampler.sample(self._widened(logits, 1), own).tokens for logits, own in parts]

    def _in_parts(
        self, plan: StepPlan, state: RunnerState, rows: StepRows, size: int
    ) -> Iterator[tuple[torch.Tensor, SamplingRows]]:
        """A head that only estimates the unlikely tokens is good enough for a guess."""
        first = 0
        for logits in self.logits(plan, state, Picks(rows.picks.indices, greedy=True)):
            for part in logits.split(size) if self._samples else ():
                yield part, rows.sampling[first : first + len(part)]
                first += len(part)

    def _widened(self, logits: torch.Tensor, copies: int) -> torch.Tensor:
        """Over the target's vocabulary, with each row so many times."""
        repeated, width = self._logits[: len(logits) * copies], min(logits.shape[1], self._vocab_size)
        columns = slice(width) if self._token_ids is None else _plain(self._token_ids)
        if width < self._vocab_size:
            _plain(repeated)[:] = _ABSENT  # the sampler may have overwritten them
        _plain(repeated).reshape(len(logits), copies, -1)[:, :, columns] = _plain(logits)[:, None, :width]
        return repeated

    def _vote(self, logits: torch.Tensor, rows: SamplingRows, found: DraftTokens) -> None:
        sampled = rows.table.view(np.float32)[:, INVERSE] > 0
        points = len(_POINTS) if sampled.any() else 1
        table = rows.table.repeat(points, axis=0)
        uniforms = table.view(np.float32)[:, UNIFORM]
        uniforms[:] = np.clip(uniforms + np.tile(_POINTS[:points], len(logits)), 0.002, 0.998)
        table[:, TOP], table[::points, TOP] = -1, np.where(sampled, -1, 0)
        tokens, scored = self._sampler.sample(self._widened(logits, points), replace(rows, table=table)).wait()
        for row, votes in enumerate(tokens.reshape(-1, points).tolist()):
            found.tokens.append(token := max(votes, key=votes.count))
            own = scored.get(row * points)
            found.confidences.append(
                0 if token < 0 else float(np.exp(own.logprob)) if own else votes.count(token) / points
            )


def _plain(rows: torch.Tensor) -> Any:
    """On a CPU, torch's copies would wake a second pool of threads."""
    return rows.numpy() if rows.device.type == "cpu" and rows.dtype != torch.bfloat16 else rows
