"""A draft model beside its target, on the ranks of the last stage. It reads the same slots, and has its own cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.speculation import Speculation, open_draft, read_speculation
from halimede.kernels.sampling import INVERSE, TOP, UNIFORM, SamplingRows
from halimede.models.llama import Llama
from halimede.models.registry import family
from halimede.parallel.state import Communicator, ParallelState
from halimede.protocol.errors import LoadError
from halimede.protocol.step import DraftTokens, StepPlan
from halimede.runner.model import Model
from halimede.runner.mtp import HiddenStates
from halimede.runner.native import NativeModel
from halimede.runner.state import RunnerState
from halimede.runner.steps import Stepper

# The target draws the token that lies at the position's random number on its cumulative distribution. The draft's
# distribution is a little different, so it draws at several points around that number, and they vote.
_POINTS = np.array([0, -0.03, 0.03, -0.07, 0.07, -0.13, 0.13], np.float32)
_LOT = 8  # sequences that are sampled at a time
_ABSENT = -1e4  # the logit of a token that only the target has


def draft_ranks(config: EngineConfig, speculation: Speculation, checkpoint: Checkpoint) -> int:
    """How many ranks share the draft. Raises LoadError if it cannot run."""
    try:
        heads = family(checkpoint).config_class.read(checkpoint.text_config).most_ranks
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None
    ranks = speculation.draft_ranks or (config.tensor_parallel_size if config.tensor_parallel_size <= heads else 1)
    if ranks > heads:
        raise LoadError(f"speculative_config.draft_tensor_parallel_size: {ranks} is too many for {heads} heads; give 1")
    return ranks


def load_draft(
    config: EngineConfig, target: Model, parallel: ParallelState, communicator: Communicator | None
) -> "DraftModel | None":
    """None where there is no draft, or this rank has no part in it."""
    speculation = read_speculation(config)
    if parallel.last and speculation.mtp:
        return _load_head(config, target, parallel, communicator)
    if not (parallel.last and target.speculates and speculation.draft):
        return None
    if (checkpoint := open_draft(config, target.checkpoint, speculation)) is None:
        return None
    ranks = draft_ranks(config, speculation, checkpoint)
    shape = family(checkpoint).config_class.read(checkpoint.text_config)
    if recurrent := any(map(shape.recurrent, range(shape.num_hidden_layers))):
        _warn(parallel, "A model with recurrent layers cannot be a draft")
    if recurrent or parallel.tp_rank >= ranks:
        return None
    settings = speculation.draft.model_copy(update={"kernels": target.platform.kind})
    place, index = ParallelState(parallel.tp_rank, ranks), target.platform.device.index or 0
    try:
        model = NativeModel(settings, checkpoint, place, communicator if ranks > 1 else None, index, target.kernels)
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None
    return DraftModel(model, target, model.forward)


def _load_head(
    config: EngineConfig, target: Model, parallel: ParallelState, communicator: Communicator | None
) -> "DraftModel | None":
    if not (isinstance(target, NativeModel) and target.decoder.mtp_names):
        _warn(parallel, "speculative_config.method is mtp, but this checkpoint has no MTP head that can be run")
        return None
    settings = config.model_copy(update={"kernels": target.platform.kind})
    place, index = ParallelState(parallel.tp_rank, parallel.tp_size), target.platform.device.index or 0
    model = NativeModel(
        settings, target.checkpoint, place, communicator, index, target.kernels, cast(Llama, target.decoder)
    )
    return DraftModel(model, target, HiddenStates(target, model).forward)


def _warn(parallel: ParallelState, problem: str) -> None:
    if parallel.samples:
        logger.warning("{}, so the model is served without speculation. The tokens are the same", problem)


class DraftModel:
    def __init__(
        self,
        model: NativeModel,
        target: Model,
        forward: Callable[[StepPlan, RunnerState, np.ndarray], Iterator[torch.Tensor]],
    ) -> None:
        self._forward = forward
        self.model, self._sampler, self._vocab_size = model, target.kernels, target.checkpoint.vocab_size
        shape, k = (_LOT * len(_POINTS), self._vocab_size), target.kernels
        self._logits = torch.full(shape, _ABSENT, dtype=k.dtype, device=k.device)

    def propose(self, stepper: Stepper, plan: StepPlan, masks: np.ndarray | None) -> DraftTokens:
        """Each sequence is sampled with its own settings and random numbers, as the target will sample it."""
        model, rows, found = self.model, stepper.settings.rows(plan), DraftTokens([], [])
        lots = self._forward(plan, stepper.state, rows.indices)
        model.writer.batch.greedy = True  # a head that only estimates the unlikely tokens is good enough for a guess
        if model.parallel.samples:
            rows.add_masks(masks, self._vocab_size)
        for lot in lots:
            for part in lot.split(_LOT) if model.parallel.samples else ():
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
