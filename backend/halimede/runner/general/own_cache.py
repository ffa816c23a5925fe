"""Runs requests one after another, each with the cache that the model's own code keeps."""

from typing import Any

import torch

from halimede.protocol.step import Chunk
from halimede.runner.general.forward import Forward, Trial


class OwnCache:
    """A model whose cache is absent, broken or shared between calls reads the whole sequence at every step."""

    def __init__(self, forward: Forward, trial: Trial) -> None:
        self._forward = forward
        self._kept: dict[int, Any] = {}  # by request: its cache, or its tokens
        self.caches = True
        self.caches = self._passes(trial)
        self._kept.clear()

    def logits(self, chunk: Chunk, rows: list[int]) -> torch.Tensor:
        kept, end = self._kept.pop(chunk.request_id) if chunk.start else None, chunk.start + len(chunk.tokens)
        if self.caches:
            logits, kept = self._forward(chunk.tokens, range(chunk.start, end), rows, kept, use_cache=True)
        else:
            kept = [*(kept or ()), *chunk.tokens]
            logits, _ = self._forward(kept, range(end), [chunk.start + row for row in rows])
        self._kept[chunk.request_id] = kept
        return logits

    def release(self, request_id: int) -> None:
        self._kept.pop(request_id, None)

    def _passes(self, trial: Trial) -> bool:
        """A prompt, then single tokens, with another request's prompt in between."""
        tokens, half = trial.tokens, len(trial.tokens) // 2
        try:
            found = [self.logits(Chunk(0, tokens[:half], 0, ()), list(range(half)))]
            self.logits(Chunk(1, tokens[half:], 0, ()), [0])
            found += [self.logits(Chunk(0, tokens[at : at + 1], at, ()), [0]) for at in range(half, len(tokens))]
        except Exception:  # code written for another transformers mostly breaks on its cache classes
            return False
        return trial.agrees(torch.cat(found))
