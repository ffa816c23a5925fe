"""Qwen3-VL: Qwen3 with three axes of RoPE, and an encoder whose inner layers also feed the first text layers."""

import math
from typing import ClassVar

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.config import ModelConfig
from halimede.models.qwen import Qwen3, Qwen3Config, Qwen3Moe, Qwen3MoeConfig
from halimede.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3_5MoeConfig
from halimede.models.vision.encoder import Encoder, Layer
from halimede.models.weights.base import Weights
from halimede.vision.qwen.model import QwenEncoder, QwenVL
from halimede.vision.qwen3_vl.settings import Qwen3_5Vision, Qwen3Vision


class Qwen3VLConfig(Qwen3Config):
    rope_theta: PositiveFloat = 500000.0


class Qwen3VL(QwenVL, Qwen3):
    config_class: ClassVar[type[ModelConfig]] = Qwen3VLConfig
    default_sections = (24, 20, 20)

    def load(self) -> None:
        self.vision = read_vision(Qwen3Vision, self.checkpoint)
        self.levels = 1 + len(self.vision.taps)
        super().load()

    def load_encoder(self) -> Encoder:
        return Qwen3Encoder(self.vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen3VLMoeConfig(Qwen3MoeConfig):
    num_key_value_heads: PositiveInt = 16
    num_experts_per_tok: PositiveInt = 4
    rope_theta: PositiveFloat = 500000.0
    norm_topk_prob: bool = True


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    config_class = Qwen3VLMoeConfig


class Qwen3Encoder(QwenEncoder):
    def __init__(self, s: Qwen3_5Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(s, weights, kernels, biased=True)
        width, side = s.hidden_size, math.isqrt(s.num_position_embeddings)
        positions = self.read(self.prefix + "pos_embed.weight", s.num_position_embeddings, width)
        self._positions = positions[: side * side].T.reshape(1, width, side, side)
        merged = width * s.spatial_merge_size**2
        self._merger = self._load_merger(self.prefix + "merger.", width, merged, outputs)
        self._taps = {
            layer: self._load_merger(f"{self.prefix}deepstack_merger_list.{index}.", merged, merged, outputs)
            for index, layer in enumerate(s.taps)
        }

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x, angles, inner = self.embed(patches), self.angles(rows, columns), []
        positions = F.interpolate(self._positions.float(), (rows, columns), mode="bilinear", align_corners=True)
        x = x + self.in_token_order(positions[0].permute(1, 2, 0)).to(x.dtype)
        for index, block in enumerate(self.blocks):
            x = block(x, angles)
            if index in self._taps:
                inner.append(self._taps[index](x))
        return [self._merger(x), *inner]

    def load_norm(self, name: str, width: int) -> Layer:
        return self.norm(name, width)

    def load_mlp(self, prefix: str, width: int, middle: int) -> Layer:
        return self.mlp(prefix + "linear_fc1", prefix + "linear_fc2", (width, middle, width))

    def _load_merger(self, prefix: str, normed: int, merged: int, outputs: int) -> Layer:
        norm = self.norm(prefix + "norm", normed)
        mlp = self.mlp(prefix + "linear_fc1", prefix + "linear_fc2", (merged, merged, outputs), approximate="none")
        return lambda x: mlp(norm(x))


class Qwen3_5VL(QwenVL, Qwen3_5):
    """Only the last layer of its encoder feeds the text model."""

    default_sections = (11, 11, 10)

    def load_encoder(self) -> Encoder:
        vision = read_vision(Qwen3_5Vision, self.checkpoint)
        return Qwen3Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen3_5VLMoe(Qwen3_5VL, Qwen3_5Moe):
    config_class = Qwen3_5MoeConfig
