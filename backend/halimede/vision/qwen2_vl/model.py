"""Qwen2-VL: Qwen2.5-VL's text model, and a plain vision transformer in which every patch sees all the others."""

import torch
from torch import Tensor

from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.vision.encoder import Encoder, Layer
from halimede.models.weights.base import Weights
from halimede.vision.qwen.model import QwenEncoder
from halimede.vision.qwen2_5_vl.model import Qwen2_5VL
from halimede.vision.qwen2_vl.settings import Qwen2Vision


class Qwen2VL(Qwen2_5VL):
    def load_encoder(self) -> Encoder:
        vision = read_vision(Qwen2Vision, self.checkpoint)
        return Qwen2Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen2Encoder(QwenEncoder):
    def __init__(self, s: Qwen2Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(s, weights, kernels, biased=False)
        merged, prefix = s.hidden_size * self.merge**2, self.prefix + "merger."
        self._norm = self.norm(prefix + "ln_q", s.hidden_size)
        self._merger = self.mlp(prefix + "mlp.0", prefix + "mlp.2", (merged, merged, outputs), approximate="none")

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x, angles = self.embed(patches), self.angles(rows, columns)
        for block in self.blocks:
            x = block(x, angles)
        return [self._merger(self._norm(x))]

    def load_norm(self, name: str, width: int) -> Layer:
        return self.norm(name, width)

    def load_mlp(self, prefix: str, width: int, middle: int) -> Layer:
        up, down = (
            self.linear(prefix + "fc1", shape=(middle, width)),
            self.linear(prefix + "fc2", shape=(width, middle)),
        )

        def mlp(x: Tensor) -> Tensor:
            inner = up(x)
            return down(inner * torch.sigmoid(1.702 * inner))

        return mlp
