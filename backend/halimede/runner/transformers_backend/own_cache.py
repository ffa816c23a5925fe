"""Runs requests one after another, each with the cache that the model's own code keeps."""

from typing import Any

import torch

from halimede.protocol.step import DRAFTS, Chunk, StepPlan
from halimede.runner.transformers_backend.forward import Baseline, Forward


class OwnCache:
    """A model whose cache is absent, broken or shared between calls reads the whole sequence at every step."""

    def __init__(self, forward: Forward, baseline: Baseline) -> None:
        self._forward = forward
        self._kept: dict[int, Any] = {}  # by slot: its cache, or its tokens
        self.caches = True
        self.caches = self._passes(baseline)
        self._kept.clear()

    def release(self, slots: list[int]) -> None:
        for slot in slots:
            self._kept.pop(slot, None)

    def step(self, plan: StepPlan, tokens: list[int], logits_indices: list[int]) -> tuple[torch.Tensor, dict[int, str]]:
        """The logits, and the cause for each of their rows whose chunk failed. Others have caches of their own."""
        parts, failures, first, done = [], dict[int, str](), 0, 0
        for slot, start, count in plan.chunks[:DRAFTS].T.tolist():
            rows = [row - first for row in logits_indices if first <= row < first + count]
            try:
                parts.append(self.logits(Chunk(slot, tokens[first : first + count], start, ()), rows))
            except Exception as error:  # such as running out of memory
                cause = f"the model's code failed: {type(error).__name__}: {error}"
                failures |= dict.fromkeys(range(done, done + len(rows)), cause)
                parts.append(torch.zeros(len(rows), self._forward.vocab_size, device=self._forward.device))
            first, done = first + count, done + len(rows)
        return torch.cat(parts), failures

    def logits(self, chunk: Chunk, rows: list[int]) -> torch.Tensor:
        kept, end = self._kept.pop(chunk.request_id) if chunk.start else None, chunk.start + len(chunk.tokens)
        if self.caches:
            logits, kept = self._forward(chunk.tokens, range(chunk.start, end), rows, kept, use_cache=True)
        else:
            kept = [*(kept or ()), *chunk.tokens]
            logits, _ = self._forward(kept, range(end), [chunk.start + row for row in rows])
        self._kept[chunk.request_id] = kept
        return logits

    def _passes(self, baseline: Baseline) -> bool:
        """A prompt, then single tokens, with another request's prompt in between."""
        tokens, half = baseline.tokens, len(baseline.tokens) // 2
        try:
            found = [self.logits(Chunk(0, tokens[:half], 0, ()), list(range(half)))]
            self.logits(Chunk(1, tokens[half:], 0, ()), [0])
            found += [self.logits(Chunk(0, tokens[at : at + 1], at, ()), [0]) for at in range(half, len(tokens))]
        except Exception:  # code written for another transformers mostly breaks on its cache classes
            return False
        return baseline.agrees(torch.cat(found))
