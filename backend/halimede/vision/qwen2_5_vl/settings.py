"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from halimede.vision.qwen.settings import Areas, QwenPreprocessing, QwenVideo, QwenVision

SPARE_POSITIONS = 32768  # Qwen2.5-VL's positions follow a video's clock, and may be this far ahead of its tokens


class Qwen2_5Vision(QwenVision):
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    depth: PositiveInt = 32
    patch_size: PositiveInt = 14
    hidden_act: Literal["silu"] = "silu"
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)
    tokens_per_second: PositiveFloat = 4  # positions, in spite of the name

    @model_validator(mode="after")
    def _holds_a_token(self) -> "Qwen2_5Vision":
        if self.window_size < self.patch_size * self.spatial_merge_size:
            raise ValueError("window_size must be at least patch_size x spatial_merge_size")
        return self


class Qwen2_5Video(QwenVideo, QwenPreprocessing):
    size: Areas = Areas(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)  # of a frame
    max_video_tokens: PositiveInt = 128000  # with cap_pixels_per_frame
