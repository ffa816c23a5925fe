"""Gemma 4: an encoder with the text model's kind of layers, whose patches are averaged in squares."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.config.checkpoint import Checkpoint
from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.gemma4 import Gemma4
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Encoder, Layer, rotate
from halimede.models.weights.base import Weights
from halimede.vision.gemma4.settings import MOST_TOKENS, Gemma4Vision


class Gemma4VL(VisionDecoder, Gemma4):
    @classmethod
    def whole_image_tokens(cls, checkpoint: Checkpoint) -> int:
        both_ways = checkpoint.text_config.get("use_bidirectional_attention") == "vision"
        return MOST_TOKENS if both_ways and not checkpoint.text_only else 0

    def load_encoder(self) -> Encoder:
        vision = read_vision(Gemma4Vision, self.checkpoint)
        return Gemma4Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Gemma4Encoder(Encoder):
    def __init__(self, s: Gemma4Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(weights, kernels, s.patch_size, s.pooling_kernel_size)
        self._s, tower, width = s, "model.vision_tower.", s.hidden_size
        self._embed = self.linear(tower + "patch_embedder.input_proj", shape=(width, 3 * self.patch**2), biased=False)
        self._positions = self.read(
            tower + "patch_embedder.position_embedding_table", 2, s.position_embedding_size, width
        )
        pairs = s.head_dim // 4
        self._frequencies = kernels.constant(1 / s.rope_base ** (torch.arange(pairs) / pairs))
        self._blocks = [self._load_block(f"{tower}encoder.layers.{index}.") for index in range(s.num_hidden_layers)]
        self._centre, self._scale = (
            kernels.constant(weights.read(tower + name, (width,)) if s.standardize else torch.tensor(usual))
            for name, usual in (("std_bias", 0.0), ("std_scale", 1.0))
        )
        self._project = self.linear("model.embed_vision.embedding_projection", shape=(outputs, width), biased=False)

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        places = self.places(rows, columns).flip(1)  # the column comes first
        x = self._embed(2 * patches[:, :, 0].permute(0, 2, 3, 1).flatten(1) - 1)
        x = x + self._positions[0, places[:, 0]] + self._positions[1, places[:, 1]]
        angles = places[:, None, :, None] * self._frequencies
        for block in self._blocks:
            x = block(x, angles)
        pooled = x.float().unflatten(0, (-1, self.merge**2)).mean(dim=1) * x.shape[1] ** 0.5
        return [self._project(self._unit((pooled - self._centre) * self._scale).to(x.dtype))]

    def _unit(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self._s.rms_norm_eps).to(x.dtype)

    def _load_block(self, prefix: str) -> Callable[[Tensor, Tensor], Tensor]:
        s, norm = self._s, partial(self.rms_norm, eps=self._s.rms_norm_eps)
        width, inner, middle = s.hidden_size, s.num_attention_heads * s.head_dim, s.intermediate_size

        def linear(*names: str, shape: tuple[int, int]) -> Layer:
            return self.linear(*(f"{prefix}{name}_proj.linear" for name in names), shape=shape, biased=False)

        qkv = linear("self_attn.q", "self_attn.k", "self_attn.v", shape=(inner, width))
        out, down = linear("self_attn.o", shape=(width, inner)), linear("mlp.down", shape=(width, middle))
        up = linear("mlp.gate", "mlp.up", shape=(middle, width))
        q_norm, k_norm = (norm(f"{prefix}self_attn.{name}_norm", s.head_dim) for name in "qk")
        before_attention, after_attention, before_mlp, after_mlp = (
            norm(f"{prefix}{name}_layernorm", width)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

        def block(x: Tensor, angles: Tensor) -> Tensor:
            q, k, v = qkv(before_attention(x)).view(len(x), 3, s.num_attention_heads, -1).unbind(1)
            q, k = (rotate(heads.unflatten(2, (2, -1)), angles).flatten(2) for heads in (q_norm(q), k_norm(k)))
            q, k, v = (part.to(self.operands).transpose(0, 1)[None] for part in (q, k, self._unit(v)))
            mixed = F.scaled_dot_product_attention(q, k, v, scale=1.0)[0].transpose(0, 1).flatten(1)
            x = x + after_attention(out(mixed.to(x.dtype)))
            gates, values = up(before_mlp(x)).chunk(2, dim=1)
            return x + after_mlp(down(F.gelu(gates, approximate="tanh") * values))

        return block
