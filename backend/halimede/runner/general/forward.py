"""Calls a transformers model with the arguments that it takes, and compares two ways of running it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from halimede.runner.general.loading import Model

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Forward:
    def __init__(self, model: Model, device: torch.device, vocab_size: int) -> None:
        self.model, self.device, self.vocab_size = model, device, vocab_size
        self.takes = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self.takes), None)

    def __call__(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        rows: Sequence[int],
        cache: Any = None,
        use_cache: bool = False,
    ) -> tuple[torch.Tensor, Any]:
        """The logits of `rows`, and the model's cache if it returns one."""
        ids, places, picks = (torch.tensor(values, device=self.device) for values in (tokens, positions, rows))
        offered = {"position_ids": places[None], "cache_position": places, "use_cache": use_cache}
        inputs = {name: value for name, value in offered.items() if name in self.takes}
        if "logits_to_keep" in self.takes and len(rows) < len(tokens):
            inputs["logits_to_keep"] = picks
        if cache is not None and self._cache_name:
            inputs[self._cache_name] = cache
        output = self.model(input_ids=ids[None], return_dict=True, **inputs)
        logits = output["logits"][0] if "logits_to_keep" in inputs else output["logits"][0, picks]
        if logits.shape[1] < self.vocab_size:
            raise ValueError(f"it gives {logits.shape[1]} logits for a vocabulary of {self.vocab_size}")
        cache = next((output[name] for name in _CACHE_NAMES if name in output.keys()), None)  # noqa: SIM118
        return logits[:, : self.vocab_size].float().contiguous(), cache


class Trial:
    """A few tokens, with their logits from one plain call. A faster way to run the model must give the same."""

    def __init__(self, forward: Forward, length: int) -> None:
        self.tokens = [(7919 * index + 11) % forward.vocab_size for index in range(length)]
        self.logits = self._plain(forward, self.tokens)
        # 16-bit rounding can send a token to other experts. A real fault moves the logits by most of their spread.
        self._tolerance = 1e-3 if forward.model.dtype == torch.float32 else 0.15
        changed = [*self.tokens[:-1], (self.tokens[-1] + 1) % forward.vocab_size]
        self.causal = self.agrees(self._plain(forward, changed)[:-1])

    def agrees(self, logits: torch.Tensor) -> bool:
        """Whether these are the logits of the first tokens, but for rounding."""
        expected = self.logits[: len(logits)]
        spread = expected - expected.mean(dim=-1, keepdim=True)
        return bool((logits - expected).norm() <= self._tolerance * spread.norm())

    @staticmethod
    def _plain(forward: Forward, tokens: list[int]) -> torch.Tensor:
        return forward(tokens, range(len(tokens)), range(len(tokens)))[0]
