"""Drafting and accepting within a step, on the device. Nothing here waits for it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from halimede.kernels.staging import download, upload
from halimede.protocol.step import COLUMNS, COUNT, DRAFTS, SAMPLES, SLOT, START, StepPlan
from halimede.runner.step.state import RunnerState


def make_drafts(plan: StepPlan, guess: Callable[[StepPlan], None]) -> None:
    """`guess` runs one pass of the draft."""
    assert plan.reads is not None
    guess(StepPlan(plan.reads))
    for done in range(1, plan.chunks[DRAFTS].max()):
        going_on = plan.chunks[:, plan.chunks[DRAFTS] > done]
        chunks = np.zeros((COLUMNS, going_on.shape[1]), np.int32)
        chunks[SLOT], chunks[START], chunks[COUNT], chunks[SAMPLES] = going_on[SLOT], going_on[START] + done, 1, 1
        guess(StepPlan(chunks, draft_pass=done))


def check_drafts(plan: StepPlan, state: RunnerState, tokens: Tensor) -> Callable[[], dict[int, list[int]]]:
    """Notes how many of each draft's tokens are wrong, before the step's own `tokens` take their places.

    The function returned waits for the drafts, by slot.
    """
    drafted = plan.chunks[DRAFTS] > 0
    if not drafted.any():
        return dict
    slots, starts, counts = plan.chunks[[SLOT, START, DRAFTS]][:, drafted]
    places = np.minimum(np.arange(counts.max()), counts[:, None] - 1)  # a shorter draft repeats its last
    first_rows = plan.logit_counts.cumsum()[drafted] - 1 - counts
    owners, positions = state.places(np.broadcast_to(slots[:, None], places.shape), starts[:, None] + 1 + places)
    guesses, lengths = state.tokens[owners, positions], upload(counts, state.device, np.int32)
    right = (guesses == tokens[upload(first_rows[:, None] + places, state.device)]).cumprod(dim=1, dtype=torch.int32)
    state.rejected[owners[:, 0]] = (lengths - right.sum(dim=1, dtype=torch.int32)).clamp(min=0)
    fetch = download(guesses)
    return lambda: {
        slot: row[:count] for slot, count, row in zip(slots.tolist(), counts.tolist(), fetch()[0].tolist(), strict=True)
    }
