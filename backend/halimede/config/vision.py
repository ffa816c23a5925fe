"""The shapes of image encoders, from config.json. Defaults are transformers'."""

import math
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, model_validator

from halimede.config.checkpoint import Checkpoint
from halimede.protocol.errors import LoadError, first_problem

SPARE_POSITIONS = 32768  # Qwen2.5-VL's positions follow a video's clock, and may be this far ahead of its tokens


class VisionSettings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class AxialRope(VisionSettings):
    rope_theta: PositiveFloat = 10000.0


class Tower(AxialRope):
    outer: ClassVar[tuple[str, ...]] = ()  # the keys that lie beside vision_config, and not in it

    rope_parameters: AxialRope | None = None  # newer files have the base in here

    @property
    def rope_base(self) -> float:
        return (self.rope_parameters or self).rope_theta


class SiglipVision(Tower):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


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


class QwenVision(Tower):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    depth: PositiveInt = 27
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2

    @model_validator(mode="after")
    def _divides(self) -> "QwenVision":
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("4 x num_heads must divide hidden_size")
        return self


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


S = TypeVar("S", bound=VisionSettings)
T = TypeVar("T", bound=Tower)


def read_vision(kind: type[T], checkpoint: Checkpoint) -> T:
    given = checkpoint.config.get("vision_config")
    if not isinstance(given, dict):
        raise LoadError(f"config.json: vision_config must be an object (got {given!r:.80})")
    return checked(kind, given | {key: checkpoint.config.get(key) for key in kind.outer}, "config.json: vision_config")


def checked(kind: type[S], values: dict[str, Any], where: str) -> S:
    """null stands for the default."""
    try:
        return kind.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise LoadError(": ".join(filter(None, (where, *first_problem(error))))) from None
