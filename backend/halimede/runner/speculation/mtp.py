"""Runs a model's MTP head as its draft model.

Each token's last hidden state is kept in the target's own cache blocks, so that it survives swaps and prefix hits. The
head's position p takes that of p and the token at p + 1. For a guess, the head's own output stands in for it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.layers import Norm
from halimede.kernels.staging import upload
from halimede.models.mtp import MtpHead
from halimede.protocol.step import COUNT, SAMPLES, SLOT, START, StepPlan
from halimede.runner.loading.native import NativeModel
from halimede.runner.model import CompiledModel, Model, ModelOutput
from halimede.runner.speculation.draft import CompiledDraft, DraftModel
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState

_STORED = torch.bfloat16


class MtpDraft(DraftModel):
    def __init__(self, model: NativeModel, target: NativeModel) -> None:
        super().__init__(model)
        assert isinstance(model.decoder, MtpHead)
        self._head, self._target_norm, self.target_layers = (
            model.decoder,
            target.decoder.final_norm,
            target.decoder.layers[-1:],
        )
        size = target.kernels.batch.block_size * target.decoder.config.hidden_size * _STORED.itemsize
        self._place = target.kernels.layout.place_extra("hidden states", size)

    def compile(self, target: Model, compiled_target: CompiledModel, blocks: int) -> CompiledDraft:
        (cache,), place = compiled_target.caches, self._place
        states = cache[:, place.offset : place.offset + place.size].view(_STORED)
        states = states.unflatten(1, (target.kernels.batch.block_size, -1))
        return _CompiledHead(
            self.model.compile(blocks, self._head.layers), target, self._head, states, self._target_norm
        )


class _CompiledHead(CompiledDraft):
    def __init__(
        self, compiled: CompiledModel, target: Model, head: MtpHead, states: Tensor, target_norm: Norm
    ) -> None:
        """`states` is [blocks, tokens, width]."""
        super().__init__(compiled, target)
        self._head, self._states, self._target_norm = head, states, target_norm

    def observe(self, plan: StepPlan, state: RunnerState, hidden_states: Sequence[Tensor]) -> None:
        (hidden,) = hidden_states
        self._states[self._places(state, *plan.token_rows())] = _normed(hidden, self._target_norm)

    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        """Position 0 has no hidden state before it, so a first chunk loses a token."""
        chunks = plan.chunks.copy()
        chunks[COUNT] -= (chunks[START] == 0) & (chunks[COUNT] > 1)
        chunks[START] = np.maximum(chunks[START] - 1, 0)
        plan, last, guessing = replace(plan, chunks=chunks), chunks[COUNT].cumsum() - 1, chunks[SAMPLES] > 0
        before = self._states[self._places(state, *plan.token_rows())]
        self._head.target_states[: len(before)] = before
        output = self.compiled.forward(plan, state, picks._replace(indices=last))
        (hidden,) = output.hidden_states
        following = self._places(state, chunks[SLOT, guessing], (chunks[START] + chunks[COUNT])[guessing])
        self._states[following] = _normed(hidden[upload(last[guessing], state.device)], self._head.final_norm)
        return output

    def _places(self, state: RunnerState, slots: np.ndarray, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        owners, pages, offsets = upload([slots, *np.divmod(positions, self._states.shape[1])], state.device)
        return state.pages[0][owners, 0, pages], offsets


def _normed(hidden: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(hidden.float(), norm.weight.shape, norm.weight, norm.eps).to(_STORED)
