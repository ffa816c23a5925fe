"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from halimede.vision.qwen.settings import Areas, QwenVideo, QwenVision


class Qwen3_5Vision(QwenVision):
    num_position_embeddings: PositiveInt = 2304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose outputs also go to the text model."""
        return ()


class Qwen3Vision(Qwen3_5Vision):
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.deepstack_visual_indexes

    @model_validator(mode="after")
    def _fits(self) -> "Qwen3Vision":
        if max(self.taps, default=0) >= self.depth:
            raise ValueError("deepstack_visual_indexes must lie below depth")
        return self


class Qwen3Video(QwenVideo):
    size: Areas = Areas(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)  # of all the frames together
    max_video_tokens: PositiveInt = 768  # of a frame, with cap_pixels_per_frame
