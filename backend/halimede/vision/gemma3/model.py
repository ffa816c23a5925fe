"""Gemma 3: SigLIP's patches are averaged into a fixed number of tokens, which see each other in both directions."""

from torch import Tensor

from halimede.config.checkpoint import Checkpoint
from halimede.config.vision import read_vision
from halimede.kernels.backend import Kernels
from halimede.models.gemma import Gemma3
from halimede.models.vision.decoder import VisionDecoder
from halimede.models.vision.encoder import Encoder
from halimede.models.vision.siglip import Siglip
from halimede.models.weights.base import Weights
from halimede.vision.gemma3.settings import Gemma3Vision


class Gemma3VL(VisionDecoder, Gemma3):
    @classmethod
    def whole_image_tokens(cls, checkpoint: Checkpoint) -> int:
        return 0 if checkpoint.text_only else int(checkpoint.config.get("mm_tokens_per_image") or 256)

    def load_encoder(self) -> Encoder:
        vision = read_vision(Gemma3Vision, self.checkpoint)
        return Gemma3Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Gemma3Encoder(Siglip):
    def __init__(self, s: Gemma3Vision, weights: Weights, kernels: Kernels, outputs: int) -> None:
        super().__init__(weights, kernels, s.patch_size, s.pool)
        root = self.root("multi_modal_projector.mm_input_projection_weight", "", "model.")
        tower, projector = root + "vision_tower.", root + "multi_modal_projector."
        self.load_tower(s, self.root("post_layernorm.weight", tower + "vision_model.", tower))
        self._pooled_norm = self.rms_norm(projector + "mm_soft_emb_norm", s.hidden_size, s.layer_norm_eps, offset=1)
        self._projection = self.read(projector + "mm_input_projection_weight", s.hidden_size, outputs)

    def project(self, x: Tensor) -> Tensor:
        return self._pooled_norm(x.mean(1)) @ self._projection.to(x.dtype)
