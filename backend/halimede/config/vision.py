"""The families that see images, and the settings that they share. Defaults are transformers'."""

from importlib import import_module
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from halimede.config.checkpoint import Checkpoint
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError
from halimede.protocol.validation import validating


class VisionFamily(NamedTuple):
    """Classes under `halimede.vision`. Each is imported by the process that needs it."""

    model: str
    processor: str


VISION_FAMILIES = {
    "idefics3": VisionFamily("idefics3.model.Idefics3", "idefics3.processor.Idefics3Processor"),
    "smolvlm": VisionFamily("idefics3.model.Idefics3", "idefics3.smolvlm_processor.SmolVLMProcessor"),
    "qwen2_vl": VisionFamily("qwen2_vl.model.Qwen2VL", "qwen2_vl.processor.Qwen2VLProcessor"),
    "qwen2_5_vl": VisionFamily("qwen2_5_vl.model.Qwen2_5VL", "qwen2_5_vl.processor.Qwen2_5VLProcessor"),
    "qwen3_vl": VisionFamily("qwen3_vl.model.Qwen3VL", "qwen3_vl.processor.Qwen3VLProcessor"),
    "qwen3_vl_moe": VisionFamily("qwen3_vl.model.Qwen3VLMoe", "qwen3_vl.processor.Qwen3VLProcessor"),
    "qwen3_5": VisionFamily("qwen3_vl.model.Qwen3_5VL", "qwen3_vl.processor.Qwen3VLProcessor"),
    "qwen3_5_moe": VisionFamily("qwen3_vl.model.Qwen3_5VLMoe", "qwen3_vl.processor.Qwen3VLProcessor"),
    "mistral3": VisionFamily("mistral3.model.Mistral3", "mistral3.processor.Mistral3Processor"),
    "gemma3": VisionFamily("gemma3.model.Gemma3VL", "gemma3.processor.Gemma3Processor"),
    "gemma4": VisionFamily("gemma4.model.Gemma4VL", "gemma4.processor.Gemma4Processor"),
}
Filter = Annotated[int, Field(ge=0, le=5)]  # one of Pillow's
Means = tuple[float, float, float] | float
Deviations = tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat

_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs"}  # in mm_processor_kwargs


def vision_class(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"halimede.vision.{module}"), name)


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


class Preprocessing(VisionSettings):
    medium: ClassVar[str] = "image"

    resample: Filter = 3
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: Means = 0.5
    image_std: Deviations = 0.5

    @classmethod
    def from_file(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A file's values, under the names of the fields."""
        return values


class ClipColours(Preprocessing):
    image_mean: Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: Deviations = (0.26862954, 0.26130258, 0.27577711)


class VideoPreprocessing(Preprocessing):
    medium = "video"

    fps: PositiveFloat = 2  # frames taken from each second
    max_frames: PositiveInt = 768


class Edge(VisionSettings):
    model_config = ConfigDict(extra="forbid")

    longest_edge: PositiveInt


P = TypeVar("P", bound=Preprocessing)
S = TypeVar("S", bound=VisionSettings)
T = TypeVar("T", bound=Tower)


def read_vision(kind: type[T], checkpoint: Checkpoint) -> T:
    given = checkpoint.config.get("vision_config")
    if not isinstance(given, dict):
        raise LoadError(f"config.json: vision_config must be an object (got {given!r:.80})")
    return checked(kind, given | {key: checkpoint.config.get(key) for key in kind.outer}, "config.json: vision_config")


def checked(kind: type[S], values: dict[str, Any], where: str) -> S:
    """null stands for the default."""
    with validating(where):
        return kind.model_validate({key: value for key, value in values.items() if value is not None})


def read_preprocessing(
    kind: type[P], checkpoint: Checkpoint, overrides: dict[str, Any] | None, beside: type[Preprocessing] | None = None
) -> P:
    """`beside` is the model's other medium. As in transformers, an override goes to each medium that has its key."""
    file, values = _stored(kind.medium, checkpoint)
    settings = checked(kind, kind.from_file(values), file).model_dump()
    given = dict(overrides or {})
    scoped = {each.medium: given.pop(_SCOPES[each.medium], {}) for each in (kind, beside) if each}[kind.medium]
    if not isinstance(scoped, dict):
        raise LoadError(f"mm_processor_kwargs: {_SCOPES[kind.medium]} must be an object")
    elsewhere = beside.model_fields.keys() - settings.keys() if beside else set()
    own = {name: value for name, value in given.items() if name not in elsewhere} | scoped
    if "size" in own:  # or else the file's other spelling would win
        settings |= dict.fromkeys(settings.keys() & {"min_pixels", "max_pixels"})
    for name, value in own.items():
        if name not in settings:
            known = ", ".join([*settings, *(() if name in scoped else sorted(elsewhere))])
            raise LoadError(f"mm_processor_kwargs: {name!r:.80} is not one of {known}")
        settings[name] = settings[name] | value if isinstance(value, dict) and name == "size" else value
    return checked(kind, settings, "mm_processor_kwargs")


def _stored(medium: str, checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """A file's name and values. Videos go by the settings of images unless they have their own."""
    combined = checkpoint.path / "processor_config.json"
    alone = checkpoint.path / f"{'video_' * (medium == 'video')}preprocessor_config.json"
    if combined.exists() and isinstance(values := read_json(combined).get(f"{medium}_processor"), dict):
        return str(combined), values
    return _stored("image", checkpoint) if medium == "video" and not alone.exists() else (str(alone), read_json(alone))
