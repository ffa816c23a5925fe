"""Qwen2-VL: as Qwen2.5-VL, but each pair of a video's frames takes one position in time."""

from halimede.processing.images.video import Clip
from halimede.vision.qwen2_5_vl.processor import Qwen2_5VLProcessor
from halimede.vision.qwen2_vl.settings import Qwen2Vision


class Qwen2VLProcessor(Qwen2_5VLProcessor):
    vision_class = Qwen2Vision

    def time_step(self, clip: Clip, frames: int) -> float:
        return 1
