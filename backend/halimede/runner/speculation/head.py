"""Runs a head on the target's hidden states as its draft model.

Each token's state is kept in the target's own cache blocks, so that it survives swaps and prefix hits, and the head
need not run until a draft is wanted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.staging import upload
from halimede.models.dflash import DFlash
from halimede.models.draft_head import DraftHead
from halimede.protocol.step import COUNT, SAMPLES, SLOT, START, StepPlan
from halimede.runner.loading.native import NativeModel
from halimede.runner.model import CompiledModel, Model, Taps
from halimede.runner.speculation.draft import CompiledDraft, DraftModel
from halimede.runner.speculation.states import HostStates, KeptStates
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState


class HeadDraft(DraftModel):
    def __init__(self, model: NativeModel, target: NativeModel, tokens: int) -> None:
        """A draft has at most so many `tokens`."""
        super().__init__(model)
        assert isinstance(model.decoder, DraftHead)
        self._head, self._tokens, self.combine = model.decoder, tokens, model.decoder.combine
        self._stored = torch.float32 if target.kernels.precision.cache == torch.float32 else torch.bfloat16
        size = target.kernels.batch.block_size * self._head.config.hidden_size * self._stored.itemsize
        self._place = target.kernels.layout.place_extra("hidden states", size)

    def compile(self, target: Model, compiled_target: CompiledModel, blocks: int) -> CompiledDraft:
        (cache,), place, head = compiled_target.caches, self._place, self._head
        rows = cache[:, place.offset : place.offset + place.size].view(self._stored)
        kind = KeptStates if target.platform.queued else HostStates
        states = kind(rows.unflatten(1, (target.kernels.batch.block_size, -1)))
        if isinstance(head, DFlash):
            return _InBlocks(self.model.compile(blocks), target, head, states, self._tokens)
        return _TokenByToken(self.model.compile(blocks, Taps([head.layers.stop], head.fed_back)), target, head, states)


class _OnStates(CompiledDraft):
    def __init__(self, compiled: CompiledModel, target: Model, head: DraftHead, states: KeptStates) -> None:
        super().__init__(compiled, target, head.token_ids)
        self._head, self._states = head, states

    def observe(self, plan: StepPlan, state: RunnerState, hidden_states: Sequence[Tensor]) -> None:
        self._states.write(state, *plan.token_rows(), hidden_states[0])

    def _one_back(self, plan: StepPlan) -> np.ndarray:
        """The chunks over the positions before their tokens. There is none before a first token."""
        chunks = plan.chunks.copy()
        chunks[COUNT] -= chunks[START] == 0
        chunks[START] = np.maximum(chunks[START] - 1, 0)
        return chunks

    def _feed(self, plan: StepPlan, state: RunnerState) -> None:
        found = self._states.read(state, *plan.token_rows())
        self._head.target_states[: len(found)] = found


class _TokenByToken(_OnStates):
    """Position p takes the state of p and the token at p + 1. At a guess, the head's own output stands in."""

    def logits(self, plan: StepPlan, state: RunnerState, picks: Picks) -> Iterator[Tensor]:
        chunks = self._one_back(plan)
        chunks[COUNT] = np.maximum(chunks[COUNT], 1)
        plan, last, guessing = replace(plan, chunks=chunks), chunks[COUNT].cumsum() - 1, chunks[SAMPLES] > 0
        self._feed(plan, state)
        output = self.compiled.forward(plan, state, picks._replace(indices=last))
        following, fed_back = (chunks[START] + chunks[COUNT])[guessing], output.hidden_states[0]
        self._states.write(state, chunks[SLOT, guessing], following, fed_back[upload(last[guessing], state.device)])
        return output.logits


class _InBlocks(_OnStates):
    """A step's first pass gives the logits of all its guesses, and the later ones only look them up."""

    def __init__(self, compiled: CompiledModel, target: Model, head: DFlash, states: KeptStates, tokens: int) -> None:
        super().__init__(compiled, target, head, states)
        self._block, first = head.settings.block_size, int(not head.settings.sample_from_anchor)
        self._guessing = np.arange(first, first + min(tokens, head.settings.block_tokens))  # a block's rows
        self._found, self._numbers = torch.empty(0), dict[int, int]()  # [chunks, guesses, vocabulary]; chunks by slot

    def logits(self, plan: StepPlan, state: RunnerState, picks: Picks) -> Iterator[Tensor]:
        if not plan.draft_pass:
            chunks = self._one_back(plan)
            chunks[COUNT] = np.maximum(chunks[COUNT] + self._block * chunks[SAMPLES], 1)
            self._feed(whole := replace(plan, chunks=chunks), state)
            ends = chunks[COUNT].cumsum()[:, None]
            rows = np.where(chunks[SAMPLES, :, None] > 0, ends - self._block + self._guessing, ends - 1)
            parts = self.compiled.forward(whole, state, picks._replace(indices=rows.flatten())).logits
            self._found = torch.cat([part.clone() for part in parts]).unflatten(0, rows.shape)
            self._numbers = {slot: number for number, slot in enumerate(chunks[SLOT].tolist())}
        numbers = upload([self._numbers[slot] for slot in plan.chunks[SLOT].tolist()], state.device)
        return iter([self._found[numbers, plan.draft_pass]])
