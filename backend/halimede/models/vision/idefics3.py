"""Idefics3 and SmolVLM: Llama, and a SigLIP encoder that sees one square tile at a time."""

from pydantic import PositiveInt
from torch import Tensor

from halimede.config.vision import Idefics3Vision, read_vision
from halimede.kernels.interface import Kernels
from halimede.models.config import ModelConfig
from halimede.models.llama import Llama
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Block, Encoder, block
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError


class Idefics3Config(ModelConfig):
    """These checkpoints leave out of text_config whatever equals Llama's default."""

    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32


class Idefics3(VisionDecoder, Llama):
    config_class = Idefics3Config
    embedding_name = "model.text_model.embed_tokens.weight"
    layer_prefix = "model.text_model.layers"
    final_norm_name = "model.text_model.norm"

    def load(self) -> None:
        if (kind := self.checkpoint.text_config.get("model_type", "llama")) != "llama":
            raise LoadError(f"config.json: Idefics3 is supported with a llama text_config, not with {kind!r}")
        super().load()

    def load_encoder(self) -> Encoder:
        return Siglip(read_vision(Idefics3Vision, self.checkpoint), self.weights, self.kernels, self.config.hidden_size)


class Siglip(Encoder):
    def __init__(self, s: Idefics3Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(weights, kernels, "model.", s.patch_size, s.scale_factor)
        width, side, prefix = s.hidden_size, s.image_size // s.patch_size, "vision_model.embeddings."
        self._embed = self.linear(prefix + "patch_embedding", shape=(width, 3, s.patch_size, s.patch_size))
        positions = self.read(prefix + "position_embedding.weight", side * side, width)
        self._positions = self.in_token_order(positions.view(side, side, width))
        self._blocks = [self._load_block(s, f"vision_model.encoder.layers.{i}.") for i in range(s.num_hidden_layers)]
        self._norm = self.norm("vision_model.post_layernorm", width, s.layer_norm_eps)
        merged = (outputs, width * s.scale_factor**2)
        self._project = self.linear("connector.modality_projection.proj", shape=merged, biased=False)

    def encode(self, patches: Tensor, rows: int, columns: int) -> list[Tensor]:
        x = self._embed(patches.flatten(1)) + self._positions
        for layer in self._blocks:
            x = layer(x, None)
        return [self._project(self._norm(x).view(len(x) // self.merge**2, -1))]

    def _load_block(self, s: Idefics3Vision, prefix: str) -> Block:
        width = s.hidden_size
        return block(
            s.num_attention_heads,
            self.norm(prefix + "layer_norm1", width, s.layer_norm_eps),
            self.linear(*(f"{prefix}self_attn.{part}_proj" for part in "qkv"), shape=(width, width)),
            self.linear(prefix + "self_attn.out_proj", shape=(width, width)),
            self.norm(prefix + "layer_norm2", width, s.layer_norm_eps),
            self.mlp(prefix + "mlp.fc1", prefix + "mlp.fc2", (width, s.intermediate_size, width)),
        )
