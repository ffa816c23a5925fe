"""What encoders share: a prompt runs in one step, and its tokens see each other in both directions."""

from dataclasses import replace

import numpy as np
import torch
from pydantic import model_validator

from halimede.kernels.layers import Attention
from halimede.kernels.staging import upload
from halimede.models.config import ModelConfig
from halimede.models.llama import Llama
from halimede.protocol.step import COUNT, StepPlan, places_within


class EncoderConfig(ModelConfig):
    """For a family whose heads share no keys, whatever config.json says."""

    @model_validator(mode="after")
    def _own_keys(self) -> "EncoderConfig":
        self.num_key_value_heads = self.num_attention_heads
        return self


class Bidirectional(Llama):
    """A layer with a window sees as far ahead as back."""

    causal = False

    def load(self) -> None:
        self._placed: Attention | None = None
        self._aheads: dict[int | None, torch.Tensor] = {}  # by window
        super().load()

    def add_attention(self, layer: Attention, prefix: str) -> Attention:
        """No key outlives its layer, so all the layers take turns in one place of the cache."""
        if layer.window not in self._aheads:
            self._aheads[layer.window] = self.kernels.integers()
        layer = replace(layer, ahead=self._aheads[layer.window])
        self._placed = self._placed or self.kernels.add_attention(layer)
        return replace(layer, place=self._placed.place, backend=self._placed.backend)

    def begin_step(self, plan: StepPlan) -> None:
        counts = plan.chunks[COUNT]
        later = counts.repeat(counts) - 1 - places_within(counts)
        for window, ahead in self._aheads.items():
            ahead[: len(later)] = upload(later.clip(max=window - 1) if window else later, ahead.device, np.int32)
