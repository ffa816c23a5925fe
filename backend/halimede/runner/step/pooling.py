"""A pooling model's step: each prompt's hidden states become one vector, however the prompt is cut into chunks."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from halimede.config.pooling import Mode
from halimede.kernels.staging import download
from halimede.models.layers import Dense
from halimede.protocol.step import COUNT, SLOT, START, Masks, StepPlan, StepResult
from halimede.runner.model import CompiledModel, Model
from halimede.runner.step.base import Step, Wait
from halimede.runner.step.sampling import NO_PICKS, Picks


class PoolingStep(Step):
    def __init__(self, model: Model, compiled: CompiledModel, slots: int) -> None:
        super().__init__(model, compiled, slots)
        assert model.checkpoint.pooling
        self._modes, self._overflow = model.checkpoint.pooling.modes, model.platform.overflow
        self._lengths = np.zeros(slots + 1, np.int64)  # of each slot's prompt
        self._partial: dict[int, list[np.ndarray]] = {}  # by slot: for each mode, what its chunks so far come to

    def run(self, plan: StepPlan, masks: Masks | None = None) -> Wait:
        self.state.apply(plan)
        for slot, about in plan.new:
            self._lengths[slot] = about.prompt_length
        counts = plan.chunks[COUNT]
        ends, picked = counts.cumsum(), self._modes in (("cls",), ("lasttoken",))
        indices = (ends - counts if self._modes == ("cls",) else ends - 1) if picked else np.arange(counts.sum())
        output = self.compiled.forward(plan, self.state, Picks(indices) if self.parallel.last else NO_PICKS)
        chunks = list(
            zip(*plan.chunks[[SLOT, START, COUNT]].tolist(), self._lengths[plan.chunks[SLOT]].tolist(), strict=True)
        )
        adapters = self.state.adapters[plan.chunks[SLOT]].tolist()
        heads = [self.model.adapted_layers.get(adapter, self.model.pooled_layers) for adapter in adapters]
        result = StepResult(np.zeros(len(plan) * self.parallel.last, np.int32), open_slots=len(self.state.open))
        copies = [download(rows.float()) for rows in output.logits]  # all of a step's come at once
        if not (copies and self.parallel.samples):
            return lambda: result

        def pool() -> StepResult:
            (rows,) = copies[0]()
            return self._pool(result, chunks, heads, rows[:, None] if picked else np.split(rows, ends[:-1]))

        if self.model.platform.queued:
            return pool
        pool()  # before the next step takes the rows' memory
        return lambda: result

    def _pool(
        self,
        result: StepResult,
        chunks: list[tuple[int, ...]],
        heads: list[Sequence[Dense]],
        parts: Iterable[np.ndarray],
    ) -> StepResult:
        for row, ((slot, start, count, length), rows) in enumerate(zip(chunks, parts, strict=True)):
            before = self._partial.pop(slot, None) if start else None
            sofar = [
                _gathered(mode, rows, start, before[index] if before else None)
                for index, mode in enumerate(self._modes)
            ]
            if start + count < length:
                self._partial[slot], vector = sofar, rows[-1]
            else:
                whole = [values / _divisor(mode, length) for mode, values in zip(self._modes, sofar, strict=True)]
                vector = result.vectors[row] = _project(np.concatenate(whole).astype(np.float32), heads[row])
            if not np.isfinite(vector).all():
                result.tokens[row], result.errors[row] = -1, self._overflow.replace("the logits", "the hidden states")
        return result


def _project(vector: np.ndarray, layers: Sequence[Dense]) -> np.ndarray:
    for layer in layers:
        vector = np.einsum("ij,j", layer.weight.numpy(), vector)  # BLAS would wake its threads
        vector = vector if layer.bias is None else vector + layer.bias.numpy()
        vector = layer.activation(torch.from_numpy(vector)).numpy() if layer.activation else vector
    return vector


def _gathered(mode: Mode, rows: np.ndarray, start: int, before: np.ndarray | None) -> np.ndarray:
    """Rows are added one after another, so the sum is the same wherever the chunks end."""
    if mode in ("cls", "lasttoken"):
        return rows[-1].copy() if mode == "lasttoken" else rows[0].copy() if before is None else before
    if mode == "weightedmean":
        rows = rows * np.arange(start + 1, start + 1 + len(rows), dtype=np.float32)[:, None]
    rows = rows if before is None else np.vstack([before, rows])
    return rows.max(axis=0) if mode == "max" else np.add.reduce(rows, axis=0)


def _divisor(mode: Mode, length: int) -> float:
    return {"mean": length, "mean_sqrt_len_tokens": length**0.5, "weightedmean": length * (length + 1) / 2}.get(mode, 1)
