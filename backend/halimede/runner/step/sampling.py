"""Which rows of a step need logits, and how each is sampled. A sequence's settings are worked out only once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from halimede.kernels import sampling as s
from halimede.kernels.sampling import SamplingRows
from halimede.kernels.staging import upload
from halimede.protocol.params import SamplingParams
from halimede.protocol.step import (
    COUNT,
    DRAFTS,
    MASKED,
    SAMPLES,
    SCORED,
    SLOT,
    START,
    SamplingMetadata,
    StepPlan,
    places_within,
)
from halimede.runner.step.state import RunnerState

# A row that ends inside known tokens is only checked for an overflow, before its chunk's blocks are cached.
CHECK, DRAW, SCORE = range(3)
_GREEDY = SamplingParams(temperature=0)


class Picks(NamedTuple):
    """The rows of a step whose logits are wanted."""

    indices: np.ndarray
    greedy: bool = False  # of each, only the place of the largest
    sampling: SamplingRows | None = None  # for a graph that draws the tokens too


NO_PICKS = Picks(np.zeros(0, np.int32))


@dataclass(slots=True)
class StepRows:
    """A step's rows of logits."""

    picks: Picks
    sampling: SamplingRows
    targets: np.ndarray  # the slot that each one's token is written to: the spare one, unless it is drawn
    previous: Callable[[], list[np.ndarray]] | None  # gives the token before each row that has a watermark

    def add_masks(self, allowed: np.ndarray | None, vocab_size: int) -> None:
        """Call it once the model is running: it may wait for the step before."""
        if allowed is None and self.previous is None:
            return
        table, width = self.sampling.table, s.mask_bytes(vocab_size)
        masks = np.zeros((0 if allowed is None else len(allowed), width), np.uint8)
        if allowed is not None:
            masks[:, : allowed.shape[1]] = allowed[:, :width]
        if self.previous:
            greens = [s.green_mask(token, vocab_size) for token in self.previous()[0].tolist()]
            table[table[:, s.GREEN] >= 0, s.GREEN] = len(masks) + np.arange(len(greens))
            masks = np.vstack([masks, *greens])
        self.sampling.masks = masks


class SamplingSettings:
    """A row of `SamplingRows.table` for each kind of row and each slot, on the host."""

    def __init__(self, state: RunnerState, vocab_size: int) -> None:
        self._state, self._vocab_size = state, vocab_size
        self._table = np.zeros((3, state.spare, s.WIDTH), np.int32)
        self._starts = np.zeros(state.spare, np.uint64)  # of its random numbers
        self._banned_until = np.zeros(state.spare, np.int64)
        self._special = np.zeros((3, state.spare), bool)  # not plain greedy
        self._no_masks = np.zeros((1, s.mask_bytes(vocab_size)), np.uint8)
        self._plain = self._row(SamplingMetadata(_GREEDY, 0, 0))

    def apply(self, plan: StepPlan) -> None:
        for slot, sampling in plan.new:
            params, rows = sampling.params, self._table[:, slot]
            rows[:], rows[DRAW] = self._plain, self._row(sampling)
            rows[SCORE, s.FORCED], rows[SCORE, s.TOP] = 1, min(params.prompt_logprobs or 0, self._vocab_size)
            self._special[:, slot] = (rows != self._plain).any(axis=1)
            rows[:, s.SLOT], rows[:, s.PROMPT] = slot, sampling.prompt_length
            self._banned_until[slot] = sampling.prompt_length + min(params.min_tokens, 2**31)
            if params.temperature:
                self._starts[slot] = s.mix(np.array([sampling.seed], np.uint64))[0]

    def rows(self, plan: StepPlan) -> StepRows:
        """In the order of `StepPlan.logit_counts`."""
        chunks, indices = plan.chunks, plan.chunks[COUNT].cumsum() - 1
        kinds, positions = chunks[SAMPLES], chunks[START] + chunks[COUNT]
        if np.count_nonzero(chunks[DRAFTS : SCORED + 1]):
            counts = plan.logit_counts
            chunks, places = chunks.repeat(counts, axis=1), places_within(counts)
            scoring = places < chunks[SCORED]
            back = np.where(scoring, chunks[COUNT], counts.repeat(counts)) - 1 - places  # from the chunk's last token
            indices, positions = indices.repeat(counts) - back, positions.repeat(counts) - back
            kinds = np.where(scoring, SCORE, chunks[SAMPLES])
        slots, drawn, masked, previous = chunks[SLOT], kinds == DRAW, plan.masked, None
        table = self._table[kinds, slots]
        table[:, s.POSITION] = positions
        if masked:
            under = (chunks[MASKED] & drawn).nonzero()[0]
            table[under, s.MASK] = np.arange(len(under))
        on_device = None
        if special := bool(np.count_nonzero(self._special[kinds, slots])):
            if self._state.unconfirmed:
                on_device = self._at_true_positions(table)
            table[:, s.BANNED] *= positions - self._state.unconfirmed < self._banned_until[slots]
            table.view(np.float32)[:, s.UNIFORM] = s.uniform(self._starts[slots], positions)
            if len(marked := (table[:, s.GREEN] >= 0).nonzero()[0]):
                previous = self._state.read_tokens(slots[marked], positions[marked] - 1)
        sampling = SamplingRows(self._state.sampling, table, self._no_masks, on_device)
        picks = Picks(indices, not (special or masked), sampling)
        return StepRows(picks, sampling, np.where(drawn, slots, self._state.spare), previous)

    def _at_true_positions(self, table: np.ndarray) -> Tensor:
        """The host works each row out for every number of drafts that may have been wrong, and the device chooses."""
        state, slots = self._state, table[:, s.SLOT]
        tables = np.stack([table] * (state.unconfirmed + 1))
        positions = tables[:, :, s.POSITION] = np.maximum(table[:, s.POSITION] - np.arange(len(tables))[:, None], 0)
        tables[:, :, s.BANNED] *= positions < self._banned_until[slots]
        tables.view(np.float32)[:, :, s.UNIFORM] = s.uniform(self._starts[slots], positions)
        owners, rows = upload([slots, np.arange(len(table))], state.device)
        return upload(tables, state.device, np.int32)[state.shifts[owners], rows]

    def _row(self, sampling: SamplingMetadata) -> np.ndarray:
        p, row = sampling.params, np.zeros(s.WIDTH, np.int32)
        floats, cuts = row.view(np.float32), p if p.temperature else _GREEDY
        row[s.TOP] = -1 if p.logprobs is None else min(p.logprobs, self._vocab_size)
        if p.logprobs is not None:
            mode = sampling.logprobs_mode
            row[s.MODE] = s.PROCESSED * mode.startswith("processed") | s.LOGITS * mode.endswith("logits")
        row[s.TOP_K] = cuts.top_k if 0 < cuts.top_k < self._vocab_size else 0
        row[s.BIASES], row[s.BANNED] = len(p.logit_bias or ()), len(sampling.banned)
        row[s.MASK], row[s.GREEN] = -1, 0 if p.watermark else -1
        floats[s.INVERSE] = p.temperature and _bounded(1 / p.temperature)
        floats[s.REPETITION] = _bounded(p.repetition_penalty)
        floats[s.TOP_P] = max(cuts.top_p, 1e-9)  # the likeliest token always stays
        floats[s.MIN_P], floats[s.TYPICAL_P] = cuts.min_p, cuts.typical_p
        floats[s.FREQUENCY], floats[s.PRESENCE] = p.frequency_penalty, p.presence_penalty
        return row


def _bounded(factor: float) -> float:
    return min(max(factor, 1 / s.HUGE), s.HUGE)
