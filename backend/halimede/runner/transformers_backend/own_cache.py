"""Runs requests one after another, each with the cache that the model's own code keeps."""

from typing import Any

import torch

from halimede.protocol.step import DRAFTS, Chunk, StepPlan
from halimede.runner.model import CompiledModel, ModelOutput
from halimede.runner.step.sampling import Picks
from halimede.runner.step.state import RunnerState
from halimede.runner.transformers_backend.forward import SAMPLED_ROWS, Baseline, Forward


class OwnCache(CompiledModel):
    """A model whose cache is absent, broken or shared between calls reads the whole sequence at every step."""

    def __init__(self, forward: Forward, works: bool) -> None:
        self._forward, self.works, self.caches = forward, works, []
        self._kept: dict[int, Any] = {}  # by slot: its cache, or its tokens

    @torch.no_grad()
    def forward(self, plan: StepPlan, state: RunnerState, picks: Picks) -> ModelOutput:
        """A chunk that fails harms no other, since each has a cache of its own."""
        for slot in plan.released:
            self._kept.pop(slot, None)
        if not len(plan):
            return ModelOutput(iter(()))
        tokens, indices = state.read_tokens(*plan.token_rows())()[0].tolist(), picks.indices.tolist()
        parts, failures, first, done = [], dict[int, str](), 0, 0
        for slot, start, count in plan.chunks[:DRAFTS].T.tolist():
            rows = [row - first for row in indices if first <= row < first + count]
            try:
                parts.append(self.logits(Chunk(slot, tokens[first : first + count], start, ()), rows))
            except Exception as error:  # such as running out of memory
                cause = f"the model's code failed: {type(error).__name__}: {error}"
                failures |= dict.fromkeys(range(done, done + len(rows)), cause)
                parts.append(torch.zeros(len(rows), self._forward.vocab_size, device=self._forward.device))
            first, done = first + count, done + len(rows)
        return ModelOutput(iter(torch.cat(parts).split(SAMPLED_ROWS)), failures=failures)

    def logits(self, chunk: Chunk, rows: list[int]) -> torch.Tensor:
        kept, end = self._kept.pop(chunk.request_id) if chunk.start else None, chunk.start + len(chunk.tokens)
        if self.works:
            logits, kept = self._forward(chunk.tokens, range(chunk.start, end), rows, kept, use_cache=True)
        else:
            kept = [*(kept or ()), *chunk.tokens]
            logits, _ = self._forward(kept, range(end), [chunk.start + row for row in rows])
        self._kept[chunk.request_id] = kept
        return logits


def cache_works(forward: Forward, baseline: Baseline) -> bool:
    """A prompt, then single tokens, with another request's prompt in between."""
    trial, tokens, half = OwnCache(forward, works=True), baseline.tokens, len(baseline.tokens) // 2
    try:
        found = [trial.logits(Chunk(0, tokens[:half], 0, ()), list(range(half)))]
        trial.logits(Chunk(1, tokens[half:], 0, ()), [0])
        found += [trial.logits(Chunk(0, tokens[at : at + 1], at, ()), [0]) for at in range(half, len(tokens))]
    except Exception:  # code written for another transformers mostly breaks on its cache classes
        return False
    return baseline.agrees(torch.cat(found))


def usual_token_bytes(model: Any, dtype: torch.dtype) -> int:
    """Of a KV cache for a model of this size."""
    settings = model.config.get_text_config().to_dict()
    heads = settings.get("num_attention_heads") or 1
    width = (settings.get("hidden_size") or 4096) * (settings.get("num_key_value_heads") or heads) // heads
    return 2 * (settings.get("num_hidden_layers") or 32) * width * dtype.itemsize
