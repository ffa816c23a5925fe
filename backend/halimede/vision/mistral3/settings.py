"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from halimede.config.vision import ClipColours, Edge, Tower


class PixtralVision(Tower):
    outer = (
        *("spatial_merge_size", "vision_feature_layer", "multimodal_projector_bias", "projector_hidden_act"),
        *("image_token_index", "image_token_id"),
    )

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu", "silu"] = "gelu"
    spatial_merge_size: PositiveInt = 2
    vision_feature_layer: int = -1  # of the layers' outputs, with the input as number 0
    multimodal_projector_bias: bool = False
    projector_hidden_act: Literal["gelu"] = "gelu"
    image_token_index: NonNegativeInt = 10
    image_token_id: NonNegativeInt | None = None  # the same, under its newer name

    @property
    def image_token(self) -> int:
        return self.image_token_index if self.image_token_id is None else self.image_token_id

    @model_validator(mode="after")
    def _fits(self) -> "PixtralVision":
        outputs = self.num_hidden_layers + 1
        if self.hidden_size % (4 * self.num_attention_heads) or not -outputs <= self.vision_feature_layer < outputs:
            raise ValueError("4 x num_attention_heads must divide hidden_size, and vision_feature_layer name a layer")
        return self


class PixtralPreprocessing(ClipColours):
    do_resize: Literal[True] = True
    size: Edge = Edge(longest_edge=1024)
