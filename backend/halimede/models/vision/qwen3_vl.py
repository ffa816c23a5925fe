"""Qwen3-VL: Qwen3 with three axes of RoPE, and an encoder whose inner layers also feed the first text layers."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from halimede.config.vision import Qwen3Vision, read_vision
from halimede.kernels.interface import Kernels, Rope
from halimede.models.qwen import Qwen3, Qwen3Config
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Block, Encoder, Layer, block
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError


class Qwen3VLConfig(Qwen3Config):
    rope_theta: PositiveFloat = 500000.0


class Qwen3VL(VisionDecoder, Qwen3):
    config_class = Qwen3VLConfig
    embedding_name = "model.language_model.embed_tokens.weight"
    layer_prefix = "model.language_model.layers"
    final_norm_name = "model.language_model.norm"
    rope_axes = 3

    def load(self) -> None:
        self.vision = read_vision(Qwen3Vision, self.checkpoint)
        self.levels = 1 + len(self.vision.deepstack_visual_indexes)
        super().load()

    def load_rope(self) -> Rope:
        """Frequencies follow time, height and width in turn. Once height or width has its number, time takes over."""
        counts = self.rope_settings.get("mrope_section", [24, 20, 20])
        if not isinstance(counts, list) or [type(count) for count in counts] != [int] * 3:
            raise LoadError(f"config.json: mrope_section must be three integers (got {counts!r:.80})")
        axes = [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(self.rotated_dims // 2)]
        return Rope(super().load_rope().table, self.kernels.constant(torch.tensor(axes * 2), torch.int32))

    def load_encoder(self) -> Encoder:
        return Qwen3Encoder(self.vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen3Encoder(Encoder):
    def __init__(self, s: Qwen3Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(weights, kernels, "model.visual.", s.patch_size, s.spatial_merge_size)
        width, side, self._frames = s.hidden_size, math.isqrt(s.num_position_embeddings), s.temporal_patch_size
        self._embed = self.linear("patch_embed.proj", shape=(width, 3, self._frames, s.patch_size, s.patch_size))
        positions = self.read("pos_embed.weight", s.num_position_embeddings, width)
        self._positions = positions[: side * side].T.reshape(1, width, side, side)
        pairs, base = width // s.num_heads // 4, s.rope_parameters.rope_theta
        self._frequencies = kernels.constant(1 / base ** (torch.arange(pairs) / pairs))
        self._blocks = [self._load_block(s, f"blocks.{index}.") for index in range(s.depth)]
        merged = width * s.spatial_merge_size**2
        self._merger = self._load_merger("merger.", width, merged, outputs)
        self._taps = {
            layer: self._load_merger(f"deepstack_merger_list.{index}.", merged, merged, outputs)
            for index, layer in enumerate(s.deepstack_visual_indexes)
        }

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x = self._embed(patches[:, :, None].expand(-1, -1, self._frames, -1, -1).flatten(1))  # a film that stands still
        positions = F.interpolate(self._positions.float(), (rows, columns), mode="bilinear", align_corners=True)
        x = x + self.in_token_order(positions[0].permute(1, 2, 0)).to(x.dtype)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2, 1)
        angles = (self.in_token_order(places).to(x.device) * self._frequencies).flatten(1)
        inner = []
        for index, layer in enumerate(self._blocks):
            x = layer(x, angles)
            if index in self._taps:
                inner.append(self._taps[index](x))
        return [self._merger(x), *inner]

    def _load_block(self, s: Qwen3Vision, prefix: str) -> Block:
        width = s.hidden_size
        return block(
            s.num_heads,
            self.norm(prefix + "norm1", width),
            self.linear(prefix + "attn.qkv", shape=(3 * width, width)),
            self.linear(prefix + "attn.proj", shape=(width, width)),
            self.norm(prefix + "norm2", width),
            self.mlp(prefix + "mlp.linear_fc1", prefix + "mlp.linear_fc2", (width, s.intermediate_size, width)),
        )

    def _load_merger(self, prefix: str, normed: int, merged: int, outputs: int) -> Layer:
        norm = self.norm(prefix + "norm", normed)
        mlp = self.mlp(prefix + "linear_fc1", prefix + "linear_fc2", (merged, merged, outputs), approximate="none")
        return lambda x: mlp(norm(x))
