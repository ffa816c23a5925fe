"""Qwen3.5 with its encoder: that of Qwen3-VL, of which only the last layer feeds the text model."""

from halimede.config.vision import Qwen3_5Vision, read_vision
from halimede.models.qwen3_5 import Qwen3_5, Qwen3_5Moe, Qwen3_5MoeConfig
from halimede.models.vision.encoder import Encoder
from halimede.models.vision.qwen import QwenVL
from halimede.models.vision.qwen3_vl import Qwen3Encoder


class Qwen3_5VL(QwenVL, Qwen3_5):
    default_sections = (11, 11, 10)

    def load_encoder(self) -> Encoder:
        vision = read_vision(Qwen3_5Vision, self.checkpoint)
        return Qwen3Encoder(vision, self.weights, self.kernels, self.config.hidden_size)


class Qwen3_5VLMoe(Qwen3_5VL, Qwen3_5Moe):
    config_class = Qwen3_5MoeConfig
