"""The settings of image models, from config.json and the image processor's file. Defaults are transformers'."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from halimede.config.checkpoint import Checkpoint, read_json
from halimede.protocol.errors import LoadError, first_problem

S = TypeVar("S", bound=BaseModel)


class _Settings(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Idefics3Vision(_Settings):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    scale_factor: PositiveInt = 2  # a token stands for a square of this many patches a side
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _divides(self) -> "Idefics3Vision":
        if self.hidden_size % self.num_attention_heads or self.image_size // self.patch_size % self.scale_factor:
            raise ValueError("num_attention_heads must divide hidden_size, and scale_factor the patches of a side")
        return self


class AxialRope(_Settings):
    rope_theta: PositiveFloat = 10000.0


class Qwen3Vision(_Settings):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    depth: PositiveInt = 27
    num_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: AxialRope = AxialRope()

    @model_validator(mode="after")
    def _fits(self) -> "Qwen3Vision":
        if self.hidden_size % (4 * self.num_heads) or max(self.deepstack_visual_indexes, default=0) >= self.depth:
            raise ValueError("4 x num_heads must divide hidden_size, and deepstack_visual_indexes lie below depth")
        return self


class Preprocessing(_Settings):
    resample: Annotated[int, Field(ge=0, le=5)]  # one of Pillow's filters
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] | float = 0.5
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat = 0.5


class Edge(_Settings):
    model_config = ConfigDict(extra="forbid")

    longest_edge: PositiveInt


class Idefics3Preprocessing(Preprocessing):
    resample: Annotated[int, Field(ge=0, le=5)] = 1
    do_resize: bool = True
    do_image_splitting: bool = True
    size: Edge = Edge(longest_edge=4 * 364)
    max_image_size: Edge = Edge(longest_edge=364)


class Areas(Edge):
    """Numbers of pixels, in spite of the names."""

    longest_edge: PositiveInt = 1280 * 28 * 28
    shortest_edge: PositiveInt = 56 * 56


class Qwen3Preprocessing(Preprocessing):
    resample: Annotated[int, Field(ge=0, le=5)] = 3
    image_mean: tuple[float, float, float] | float = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat = (0.26862954, 0.26130258, 0.27577711)
    do_resize: Literal[True] = True
    size: Areas = Areas()
    min_pixels: PositiveInt | None = None  # these two win over `size`
    max_pixels: PositiveInt | None = None


def read_vision(kind: type[S], checkpoint: Checkpoint) -> S:
    given = checkpoint.config.get("vision_config")
    if not isinstance(given, dict):
        raise LoadError(f"config.json: vision_config must be an object (got {given!r:.80})")
    return _checked(kind, given | {"scale_factor": checkpoint.config.get("scale_factor")}, "config.json: vision_config")


def read_preprocessing(kind: type[S], checkpoint: Checkpoint, overrides: dict[str, Any] | None) -> S:
    combined, alone = checkpoint.path / "processor_config.json", checkpoint.path / "preprocessor_config.json"
    values = read_json(combined).get("image_processor") if combined.exists() else None
    file, values = (combined, values) if isinstance(values, dict) else (alone, read_json(alone))
    settings = _checked(kind, values, str(file)).model_dump()
    if "size" in (overrides or {}):  # or else the file's other spelling would win
        settings |= dict.fromkeys(settings.keys() & {"min_pixels", "max_pixels"})
    for name, value in (overrides or {}).items():
        if name not in settings:
            raise LoadError(f"mm_processor_kwargs: {name!r:.80} is not one of {', '.join(settings)}")
        settings[name] = settings[name] | value if isinstance(value, dict) and name == "size" else value
    return _checked(kind, settings, "mm_processor_kwargs")


def _checked(kind: type[S], values: dict[str, Any], where: str) -> S:
    try:
        return kind.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        raise LoadError(": ".join(filter(None, (where, *first_problem(error))))) from None
