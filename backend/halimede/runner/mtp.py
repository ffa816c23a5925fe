"""Runs a model's MTP head as its draft model.

The model leaves each token's last hidden state in its own cache blocks, so that it survives swaps and prefix hits. The
head's position p takes that of p and the token at p + 1. For a guess, the head's own output stands in for it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.kernels.interface import Runs
from halimede.kernels.transfer import upload
from halimede.models.mtp import MtpHead
from halimede.protocol.step import COUNT, SAMPLES, START, StepPlan
from halimede.runner.native import NativeModel
from halimede.runner.state import RunnerState

_STORED = torch.bfloat16


class HiddenStates:
    """Make it before the target's cache is sized."""

    def __init__(self, target: NativeModel, head: NativeModel) -> None:
        self._target, self._head, k = target, head, target.kernels
        self._shape = k.batch.block_size, target.decoder.config.hidden_size
        self._size = self._shape[0] * self._shape[1] * _STORED.itemsize
        ((_, self._offset),) = k.place(0, [self._size])
        target.hidden_runs = Runs(self._offset, self._size)
        target.block_bytes, target.decoder.can_defer = {k.device: k.block_bytes}, False
        target.after_body, head.before_body = partial(self._keep, target), self._feed

    def forward(self, plan: StepPlan, state: RunnerState, logits_indices: np.ndarray) -> Iterator[Tensor]:
        """Like a draft model's. Position 0 has no hidden state before it, so a first chunk loses a token."""
        chunks = plan.chunks.copy()
        chunks[COUNT] -= (chunks[START] == 0) & (chunks[COUNT] > 1)
        chunks[START] = np.maximum(chunks[START] - 1, 0)
        last = chunks[COUNT].cumsum() - 1
        guessing = chunks[SAMPLES] > 0
        slots, positions = chunks[0, guessing], (chunks[START] + chunks[COUNT])[guessing]

        def keep(hidden: Tensor) -> None:
            device, size = hidden.device, self._shape[0]
            owners, places, offsets, rows = upload([slots, positions // size, positions % size, last[guessing]], device)
            self._states()[state.pages[0][owners, 0, places], offsets] = _normed(hidden[rows], self._head)

        self._head.after_body = keep
        return self._head.forward(replace(plan, chunks=chunks), state.shifted, last)

    def _states(self) -> Tensor:
        """[blocks, tokens, width]"""
        return (
            self._target.kernels.cache[:, self._offset : self._offset + self._size]
            .view(_STORED)
            .unflatten(1, self._shape)
        )

    def _places(self, model: NativeModel) -> tuple[Tensor, Tensor]:
        batch = model.kernels.batch
        slots = batch.slots[0][0, : batch.num_tokens]
        return slots // batch.block_size, slots % batch.block_size

    def _keep(self, model: NativeModel, hidden: Tensor) -> None:
        self._states()[self._places(model)] = _normed(hidden[: model.kernels.batch.num_tokens], model)

    def _feed(self) -> None:
        states = self._states()[self._places(self._head)]
        cast(MtpHead, self._head.decoder).hidden[: len(states)] = states


def _normed(hidden: Tensor, model: NativeModel) -> Tensor:
    norm = model.decoder.final_norm
    return F.rms_norm(hidden.float(), norm.weight.shape, norm.weight, norm.eps).to(_STORED)
