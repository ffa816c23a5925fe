"""Calls a transformers model with the arguments that it takes, and compares two ways of running it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from halimede.config.checkpoint import Checkpoint
from halimede.protocol.errors import LoadError
from halimede.runner.transformers_backend.loading import Module

SAMPLED_ROWS = 96  # at a time
_BASELINE_TOKENS = 12
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Forward:
    def __init__(self, model: Module, device: torch.device, vocab_size: int, rounding: torch.dtype) -> None:
        """`rounding` is the coarsest type that its activations pass through."""
        self.model, self.device, self.vocab_size, self.rounding = model, device, vocab_size, rounding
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


class Baseline:
    """A few tokens, with their logits from one plain call. A faster way to run the model must give the same."""

    def __init__(self, forward: Forward, length: int) -> None:
        self.tokens = [(7919 * index + 11) % forward.vocab_size for index in range(length)]
        self.logits = self._plain(forward, self.tokens)
        self._tolerance = tolerance(forward)
        changed = [*self.tokens[:-1], (self.tokens[-1] + 1) % forward.vocab_size]
        self.causal = self.agrees(self._plain(forward, changed)[:-1])

    def agrees(self, logits: torch.Tensor) -> bool:
        """Whether these are the logits of the first tokens, but for rounding.

        Rounding can also send a token to other experts, so a quarter of the rows may be off. A fault moves more.
        """
        expected = self.logits[: len(logits)]
        spread = expected - expected.mean(dim=-1, keepdim=True)
        close = (logits - expected).norm(dim=-1) <= self._tolerance * spread.norm(dim=-1)
        exact = self._tolerance < 1e-3  # float32 all but never changes an expert
        return bool(close.all() if exact else 4 * (~close).sum() <= len(close))

    @staticmethod
    def _plain(forward: Forward, tokens: list[int]) -> torch.Tensor:
        return forward(tokens, range(len(tokens)), range(len(tokens)))[0]


def check_forward(forward: Forward, checkpoint: Checkpoint, overflow: str) -> Baseline:
    """Raises LoadError unless it runs as a decoder-only language model does."""
    try:
        baseline = Baseline(forward, min(_BASELINE_TOKENS, checkpoint.max_model_len))
    except Exception as error:  # this runs the model's code, which may raise anything
        raise checkpoint.refusal(f"it failed on a trial prompt: {type(error).__name__}: {error}") from error
    if not baseline.logits.isfinite().all():
        raise checkpoint.refusal(f"on a trial prompt, {overflow}")
    if not baseline.causal:
        raise checkpoint.refusal("its logits depend on later tokens, so it is not a decoder-only language model")
    try:
        forward(baseline.tokens[:1], [checkpoint.max_model_len - 1], [0])
    except Exception as error:
        name = type(forward.model).__name__
        raise LoadError(f"max_model_len: {name} cannot reach {checkpoint.max_model_len} tokens: {error}") from None
    return baseline


def tolerance(forward: Forward) -> float:
    """How far rounding can move a row of logits, as a share of its spread.

    A layer rounds its hidden state about eight times, and independent errors add up as a square root. One rounding is
    the dtype's epsilon, or that of a float32 sum over the hidden size. Cards may multiply float32 with 11 bits.
    """
    settings, device = forward.model.config.get_text_config(), forward.device
    layers, width = getattr(settings, "num_hidden_layers", 32), getattr(settings, "hidden_size", 4096)
    summing = torch.finfo(torch.float32).eps * width**0.5 if device.type == "cpu" else torch.finfo(torch.float16).eps
    return max(torch.finfo(forward.rounding).eps, summing) * (8 * layers) ** 0.5
