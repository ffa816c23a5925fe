"""Idefics3 and SmolVLM: Llama, and a SigLIP encoder that sees one square tile at a time."""

from pydantic import PositiveInt
from torch import Tensor

from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.config import ModelConfig
from halimede.models.llama import Llama
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Encoder
from halimede.models.vision.siglip import Siglip
from halimede.models.weights.base import Weights
from halimede.protocol.errors import LoadError
from halimede.vision.idefics3.settings import Idefics3Vision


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
        vision = read_vision(Idefics3Vision, self.checkpoint)
        return Idefics3Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Idefics3Encoder(Siglip):
    def __init__(self, s: Idefics3Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(weights, kernels, s.patch_size, s.scale_factor)
        self.load_tower(s, "model.vision_model.")
        merged = (outputs, s.hidden_size * s.scale_factor**2)
        self._project = self.linear("model.connector.modality_projection.proj", shape=merged, biased=False)

    def project(self, x: Tensor) -> Tensor:
        return self._project(x.flatten(1))
