"""What Qwen's vision models share: three axes of RoPE in the text model, and two in an encoder of pairs of frames."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from halimede.kernels.backend import Kernels
from halimede.kernels.layers import Rope
from halimede.models.llama import Llama
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Encoder, EncoderBlock, Layer
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError
from halimede.vision.qwen.settings import QwenVision


class QwenVL(VisionDecoder, Llama):
    rope_axes = 3
    default_sections: ClassVar[tuple[int, int, int]]

    @property
    def sections(self) -> list[int]:
        """How many of RoPE's frequencies follow time, height and width."""
        counts = self.rope_settings.get("mrope_section", list(self.default_sections))
        if not isinstance(counts, list) or [type(count) for count in counts] != [int] * 3:
            raise LoadError(f"config.json: mrope_section must be three integers (got {counts!r:.80})")
        return counts

    def frequency_axes(self) -> list[int]:
        """Frequencies follow time, height and width in turn. Once height or width has its number, time takes over."""
        return [pair % 3 if pair // 3 < self.sections[pair % 3] else 0 for pair in range(self.rotated_dims // 2)]

    def load_rope(self) -> Rope:
        axes = self.kernels.constant(torch.tensor(self.frequency_axes() * 2), torch.int32)
        return Rope(super().load_rope().table, axes)


class QwenEncoder(Encoder):
    def __init__(self, s: QwenVision, weights: Weights, kernels: Kernels, biased: bool) -> None:
        super().__init__(weights, kernels, s.patch_size, s.spatial_merge_size)
        self.prefix = self.root("patch_embed.proj.weight", "model.visual.", "visual.")
        self._frames = s.temporal_patch_size
        shape = (s.hidden_size, 3, self._frames, s.patch_size, s.patch_size)
        self._embed = self.linear(self.prefix + "patch_embed.proj", shape=shape, biased=biased)
        pairs = s.hidden_size // s.num_heads // 4
        self._frequencies = kernels.constant(1 / s.rope_base ** (torch.arange(pairs) / pairs))
        self.blocks = [self._load_block(s, f"{self.prefix}blocks.{index}.") for index in range(s.depth)]

    @abstractmethod
    def load_norm(self, name: str, width: int) -> Layer: ...

    @abstractmethod
    def load_mlp(self, prefix: str, width: int, middle: int) -> Layer: ...

    def embed(self, patches: Tensor) -> Tensor:
        """An image is a film that stands still."""
        return self._embed(patches.expand(-1, -1, self._frames, -1, -1).flatten(1))

    def angles(self, rows: int, columns: int) -> Tensor:
        return (self.places(rows, columns)[..., None] * self._frequencies).flatten(1)

    def _load_block(self, s: QwenVision, prefix: str) -> EncoderBlock:
        width = s.hidden_size
        return EncoderBlock(
            s.num_heads,
            self.operands,
            self.load_norm(prefix + "norm1", width),
            self.linear(prefix + "attn.qkv", shape=(3 * width, width)),
            self.linear(prefix + "attn.proj", shape=(width, width)),
            self.load_norm(prefix + "norm2", width),
            self.load_mlp(prefix + "mlp.", width, s.intermediate_size),
        )
