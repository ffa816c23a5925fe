"""Mistral 3: Mistral, and Pixtral's encoder, which takes an image at its own shape with RoPE on rows and columns."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.config import ModelConfig
from halimede.models.llama import Llama
from halimede.models.mistral import Ministral3, Ministral3Config, MistralConfig
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Encoder, EncoderBlock
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError
from halimede.vision.mistral3.settings import PixtralVision

_EPS = 1e-5


class Mistral3(VisionDecoder, Llama):
    config_class: ClassVar[type[ModelConfig]] = MistralConfig

    @classmethod
    def variant(cls, text_config: dict[str, Any]) -> type["Mistral3"]:
        """Ministral 3 goes by the same model_type, and differs only in its text model."""
        return Ministral3VL if text_config.get("model_type") == "ministral3" else cls

    def load(self) -> None:
        if (kind := self.checkpoint.text_config.get("model_type", "mistral")) not in ("mistral", "ministral3"):
            raise LoadError(f"config.json: text_config must be of mistral or ministral3 (got {kind!r:.80})")
        if self.embedding_name in self.weights:  # published files leave the key out, whether they have a head or not
            may_tie = self.checkpoint.config.get("tie_word_embeddings", True)
            self.config.tie_word_embeddings = may_tie and self.head_name not in self.weights
        super().load()

    def load_encoder(self) -> Encoder:
        self._vision = read_vision(PixtralVision, self.checkpoint)
        return Pixtral(self._vision, self.weights, self.kernels, self.config.hidden_size, self.config.rms_norm_eps)

    def blank(self, token_ids: Tensor) -> None:
        """The breaks between an image's rows keep their embeddings."""
        token_ids.masked_fill_(token_ids == self._vision.image_token, self.config.vocab_size)


class Ministral3VL(Mistral3, Ministral3):
    config_class = Ministral3Config


class Pixtral(Encoder):
    def __init__(self, s: PixtralVision, weights: Weights, kernels: Kernels, outputs: int, eps: float) -> None:
        super().__init__(weights, kernels, s.patch_size, s.spatial_merge_size)
        width, root = s.hidden_size, self.root("vision_tower.ln_pre.weight", "", "model.")
        tower, projector = root + "vision_tower.", root + "multi_modal_projector."
        self._embed = self.linear(tower + "patch_conv", shape=(width, 3, s.patch_size, s.patch_size), biased=False)
        self._first_norm = self.rms_norm(tower + "ln_pre", width, _EPS)
        pairs = width // s.num_attention_heads // 2
        frequencies = 1 / s.rope_base ** (torch.arange(pairs) / pairs)
        self._frequencies = kernels.constant(frequencies.view(-1, 2).T.contiguous())  # rows and columns take turns
        layers = range(s.vision_feature_layer % (s.num_hidden_layers + 1))
        self._blocks = [self._load_block(s, f"{tower}transformer.layers.{index}.") for index in layers]
        for index in range(len(layers), s.num_hidden_layers):  # the features are taken before these
            weights.skip(f"{tower}transformer.layers.{index}.")
        self._norm, merged = self.rms_norm(projector + "norm", width, eps), (width, width * self.merge**2)
        self._merge = self.linear(projector + "patch_merger.merging_layer", shape=merged, biased=False)
        self._project = self.mlp(
            projector + "linear_1",
            projector + "linear_2",
            (width, outputs, outputs),
            "none",
            s.multimodal_projector_bias,
        )

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x = self._first_norm(self._embed(patches.flatten(1)))
        angles = (self.places(rows, columns)[..., None] * self._frequencies).flatten(1)
        for block in self._blocks:
            x = block(x, angles)
        x = self._project(self._merge(self._norm(x).unflatten(0, (-1, self.merge**2)).transpose(1, 2).flatten(1)))
        with_breaks = F.pad(x.unflatten(0, (rows // self.merge, -1)), (0, 0, 0, 1))
        return [with_breaks.flatten(0, 1)[:-1]]

    def _load_block(self, s: PixtralVision, prefix: str) -> EncoderBlock:
        width, activation = s.hidden_size, F.silu if s.hidden_act == "silu" else F.gelu
        return EncoderBlock(
            s.num_attention_heads,
            self.operands,
            self.rms_norm(prefix + "attention_norm", width, _EPS),
            self.linear(*(f"{prefix}attention.{part}_proj" for part in "qkv"), shape=(width, width), biased=False),
            self.linear(prefix + "attention.o_proj", shape=(width, width), biased=False),
            self.rms_norm(prefix + "ffn_norm", width, _EPS),
            self.gated_mlp(prefix + "feed_forward.", width, s.intermediate_size, activation, biased=False),
        )
