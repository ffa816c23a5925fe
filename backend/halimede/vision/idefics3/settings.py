"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt, model_validator

from halimede.config.vision import Edge, Filter, Preprocessing, SiglipVision, VideoPreprocessing


class Idefics3Vision(SiglipVision):
    outer = ("scale_factor",)

    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32
    scale_factor: PositiveInt = 2  # a token stands for a square of this many patches a side

    @model_validator(mode="after")
    def _divides(self) -> "Idefics3Vision":
        if self.hidden_size % self.num_attention_heads or self.image_size // self.patch_size % self.scale_factor:
            raise ValueError("num_attention_heads must divide hidden_size, and scale_factor the patches of a side")
        return self


class Idefics3Preprocessing(Preprocessing):
    resample: Filter = 1
    do_resize: bool = True
    do_image_splitting: bool = True
    size: Edge = Edge(longest_edge=4 * 364)
    max_image_size: Edge = Edge(longest_edge=364)


class SmolVLMVideo(VideoPreprocessing):
    resample: Filter = 1
    fps: PositiveFloat = 1
    max_frames: PositiveInt = 64
    num_frames: PositiveInt | None = None  # the same, and it wins
    size: Edge = Edge(longest_edge=4 * 364)

    @classmethod
    def from_file(cls, values: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(sampling := values.get("video_sampling"), dict):
            return values | {"max_frames": values.get("num_frames"), "num_frames": None}
        return {"size": sampling.get("video_size")} | values | sampling | {"num_frames": None}

    @model_validator(mode="after")
    def _one_limit(self) -> "SmolVLMVideo":
        self.max_frames = self.num_frames or self.max_frames
        return self
