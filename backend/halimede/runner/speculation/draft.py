"""A draft model reads its target's slots and block tables, and has a cache of its own."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from halimede.kernels.sampling import INVERSE, TOP, UNIFORM, SamplingRows
from halimede.protocol.step import DraftTokens, StepPlan
from halimede.runner.model import CompiledModel, Model, ModelOutput
from halimede.runner.step.sampling import Picks, StepRows
from halimede.runner.step.state import RunnerState

# The target draws the token that lies at the position's random number on its cumulative distribution. The draft's
# distribution is a little different, so it draws at several points around that number, and they vote.
_POINTS = np.array([0, -0.03, 0.03, -0.07, 0.07, -0.13, 0.13], np.float32)
_VOTERS = 8  # sequences that are sampled at a time
_ABSENT = -1e4  # the logit of a token that only the target has


class DraftModel:
    target_layers: Collection[int] = ()  # whose hidden states it reads

    def __init__(self, model: Model) -> None:
        self.model = model

    def compile(self, target: Model, compiled_target: CompiledModel, blocks: int) -> "CompiledDraft":
        return CompiledDraft(self.model.compile(blocks), target)


class CompiledDraft:
    def __init__(self, compiled: CompiledModel, target: Model) -> None:
        self.compiled, self._sampler, self._samples = compiled, target.kernels.sampler, target.rank.parallel.samples
        self._vocab_size = target.checkpoint.vocab_size
        self._logits = target.kernels.buffer(_VOTERS * len(_POINTS), self._vocab_size).fill_(_ABSENT)

    def observe(self, plan: StepPlan, state: RunnerState, hidden_states: Sequence[torch.Tensor]) -> None:
        """The target has run a step."""

    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        return self.compiled.forward(plan, state, picks)

    def propose(self, plan: StepPlan, state: RunnerState, rows: StepRows, masks: np.ndarray | None) -> DraftTokens:
        """Each sequence is sampled with its own settings and random numbers, as the target will sample it."""
        found = DraftTokens([], [])
        # A head that only estimates the unlikely tokens is good enough for a guess.
        output = self.forward(plan, state, Picks(rows.picks.indices, greedy=True))
        if self._samples:
            rows.add_masks(masks, self._vocab_size)
        for logits in output.logits:
            if self._samples:
                for part in logits.split(_VOTERS):
                    first = len(found.tokens)
                    self._vote(part, rows.sampling[first : first + len(part)], found)
        return found

    def _vote(self, logits: torch.Tensor, rows: SamplingRows, found: DraftTokens) -> None:
        sampled = rows.table.view(np.float32)[:, INVERSE] > 0
        points, width = len(_POINTS) if sampled.any() else 1, min(logits.shape[1], self._vocab_size)
        table, repeated = rows.table.repeat(points, axis=0), self._logits[: len(logits) * points]
        uniforms = table.view(np.float32)[:, UNIFORM]
        uniforms[:] = np.clip(uniforms + np.tile(_POINTS[:points], len(logits)), 0.002, 0.998)
        table[:, TOP], table[::points, TOP] = -1, np.where(sampled, -1, 0)
        _plain(repeated).reshape(len(logits), points, -1)[:, :, :width] = _plain(logits)[:, None, :width]
        tokens, scored = self._sampler.sample(repeated, replace(rows, table=table)).wait()
        for row, votes in enumerate(tokens.reshape(-1, points).tolist()):
            found.tokens.append(token := max(votes, key=votes.count))
            own = scored.get(row * points)
            found.confidences.append(
                0 if token < 0 else float(np.exp(own.logprob)) if own else votes.count(token) / points
            )


def _plain(rows: torch.Tensor) -> Any:
    """On a CPU, torch's copies would wake a second pool of threads."""
    return rows.numpy() if rows.device.type == "cpu" else rows
