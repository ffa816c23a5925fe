"""DFlash (Chen et al., 2026): a few layers that guess a whole block of tokens in one pass.

A chunk has rows of context, and then the block: the newest token and masks. In every layer, a row of context makes its
keys and values from the target's state. Its other results are not used.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

import numpy as np

from halimede.config.heads import KEY, HeadSettings
from halimede.kernels.backend import Body
from halimede.kernels.linear import Rows
from halimede.kernels.ops import Ops
from halimede.kernels.staging import upload
from halimede.models.decoder import Decoder
from halimede.models.draft_head import DraftHead
from halimede.models.layers import Block, Hidden, SelfAttention
from halimede.models.llama import Llama
from halimede.protocol.step import COUNT, SAMPLES, StepPlan, places_within

_SHUT = 80.0  # a logit at which a gate passes all, or nothing


class DFlash(DraftHead):
    token_shift = 0
    sees_ahead = True

    def __init__(self, target: Decoder, loader: Llama) -> None:
        super().__init__(target, loader)
        self.settings = HeadSettings(**self.checkpoint.config[KEY])
        self._in_block, self._ahead = self.kernels.buffer(self.kernels.batch.max_tokens, 1), self.kernels.integers()

    def load(self) -> None:
        self._fc = self.load_fc(len(self.settings.taps) * self.settings.target_hidden_size)
        self._state_norm, self.ropes = self.load_norm("hidden_norm"), self.load_ropes()
        self.blocks = [self.load_block(f"layers.{index}.", index) for index in self.layers]
        self.final_norm = self.load_norm("norm")
        self.load_tables()
        self.weights.release()

    def load_block(self, prefix: str, index: int) -> Block:
        block = super().load_block(prefix, index)
        assert isinstance(block.attention, SelfAttention)
        if self.settings.sliding_window_non_causal or not block.attention.core.window:
            block.attention.core.ahead = self._ahead
        block.attention_norm = replace(block.attention_norm, feeds=None)
        return block

    def combine(self, ops: Ops[Rows], taps: list[Rows]) -> Rows:
        return ops.add_norm(ops.linear(reduce(ops.concat, taps), self._fc), None, self._state_norm)[0]

    def begin_step(self, plan: StepPlan) -> None:
        """A chunk that samples ends with a block."""
        counts, size = plan.chunks[COUNT], self.settings.block_size
        later = (counts - 1).repeat(counts) - places_within(counts)
        inside = (later < size) & (plan.chunks[SAMPLES] > 0).repeat(counts)
        ahead, within, masked = upload(
            [later * inside, inside, inside & (later < size - 1)], self.kernels.device, np.int32
        )
        rows = len(later)
        self._ahead.zero_()[:rows] = ahead
        self._in_block[:rows, 0] = (2 * within - 1) * _SHUT
        self.target_states[:rows].masked_fill_(within[:, None] > 0, 0)
        self.kernels.batch.token_ids[:rows].masked_fill_(masked > 0, self.settings.mask_token_id or 0)

    def forward(self, ops: Ops[Rows], x: Rows, wanted: Collection[int] = (), defer: bool = False) -> Body[Rows]:
        hidden, angles = Hidden(x), ops.rotary(self.ropes[0]) if self.ropes[0] else None
        for block in self.blocks:
            x, residual = hidden.norm(ops, block.attention_norm)
            x = ops.add(ops.gate(x, ops.wrap(self._in_block)), ops.wrap(self.target_states))
            hidden = block.finish(ops, block.attention(ops, x, angles), residual)
        state = hidden.total(ops)
        return Body([], lambda picked: self.logits(picked, Hidden(picked.pick(state))))
