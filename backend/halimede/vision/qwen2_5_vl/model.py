"""Qwen2.5-VL: Qwen2 with three axes of RoPE, and an encoder that attends within windows in all but a few layers."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.kernels.layers import Rope
from halimede.models.qwen import Qwen2, QwenConfig
from halimede.models.vision.encoder import Encoder, Layer
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError
from halimede.vision.qwen.model import QwenEncoder, QwenVL
from halimede.vision.qwen2_5_vl.settings import SPARE_POSITIONS, Qwen2_5Vision


class Qwen2_5VLConfig(QwenConfig):
    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 32768
    max_window_layers: int = 80
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 1e6


class Qwen2_5VL(QwenVL, Qwen2):
    config_class = Qwen2_5VLConfig
    default_sections = (16, 24, 24)
    spare_positions = SPARE_POSITIONS  # a long video's clock runs ahead of its tokens

    def frequency_axes(self) -> list[int]:
        """The highest frequencies follow time, the next height, and the lowest width."""
        if min(self.sections) < 0 or 2 * sum(self.sections) != self.rotated_dims:
            raise LoadError(f"config.json: mrope_section must add up to {self.rotated_dims // 2}")
        return [axis for axis, count in enumerate(self.sections) for _ in range(count)]

    def load_rope(self) -> Rope:
        if (kind := self.rope_settings["rope_type"]) in ("dynamic", "longrope"):
            raise LoadError(f"config.json: Qwen2.5-VL is not supported with rope_type {kind!r}; use yarn")
        return super().load_rope()

    def load_encoder(self) -> Encoder:
        vision = read_vision(Qwen2_5Vision, self.checkpoint)
        return Qwen2_5Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen2_5Encoder(QwenEncoder):
    def __init__(self, s: Qwen2_5Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(s, weights, kernels, biased=False)
        self._global, self._window = s.fullatt_block_indexes, s.window_size // self.merge // self.patch * self.merge
        merged, prefix = s.hidden_size * self.merge**2, self.prefix + "merger."
        self._norm = self.rms_norm(prefix + "ln_q", s.hidden_size)
        self._merger = self.mlp(prefix + "mlp.0", prefix + "mlp.2", (merged, merged, outputs), approximate="none")

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x, angles, windows = self.embed(patches), self.angles(rows, columns), self._windows(rows, columns)
        for index, block in enumerate(self.blocks):
            x = block(x, angles, None if index in self._global else windows)
        return [self._merger(self._norm(x))]

    def load_norm(self, name: str, width: int) -> Layer:
        return self.rms_norm(name, width)

    def load_mlp(self, prefix: str, width: int, middle: int) -> Layer:
        return self.gated_mlp(prefix, width, middle, F.silu, biased=True)

    def _windows(self, rows: int, columns: int) -> Tensor:
        """The patches of each square. Those at the right and at the bottom may be cut short."""
        places, side = self.places(rows, columns), self._window
        grid = places.new_full((rows + -rows % side, columns + -columns % side), -1)
        grid[places.unbind(1)] = torch.arange(len(places), device=places.device)
        return grid.unfold(0, side, side).unfold(1, side, side).reshape(-1, side * side)
