"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

import math
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from halimede.config.vision import (
    Filter,
    Preprocessing,
    SiglipVision,
    VisionSettings,
)


class Gemma3Vision(SiglipVision):
    outer = ("mm_tokens_per_image",)

    mm_tokens_per_image: PositiveInt = 256

    @property
    def pool(self) -> int:
        """A token stands for a square of this many patches a side."""
        return self.image_size // self.patch_size // math.isqrt(self.mm_tokens_per_image)

    @model_validator(mode="after")
    def _divides(self) -> "Gemma3Vision":
        patches = (self.image_size // self.patch_size) ** 2
        if self.hidden_size % self.num_attention_heads or not 0 < self.pool**2 * self.mm_tokens_per_image == patches:
            raise ValueError("num_attention_heads must divide hidden_size, and mm_tokens_per_image tile the patches")
        return self


class Square(VisionSettings):
    model_config = ConfigDict(extra="forbid")

    height: PositiveInt
    width: PositiveInt


class Gemma3Preprocessing(Preprocessing):
    resample: Filter = 2
    do_resize: Literal[True] = True
    size: Square = Square(height=224, width=224)
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: PositiveInt = 256
    pan_and_scan_max_num_crops: Annotated[int, Field(ge=1, le=200)] = 4
    pan_and_scan_min_ratio_to_activate: PositiveFloat = 1.2
