"""How images and videos are sampled and resized, from the processor's files. Defaults are transformers'."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from halimede.config.checkpoint import Checkpoint
from halimede.config.text import read_json
from halimede.config.vision import VisionSettings, checked
from halimede.protocol.errors import LoadError

Filter = Annotated[int, Field(ge=0, le=5)]  # one of Pillow's
Means = tuple[float, float, float] | float
Deviations = tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat

_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs"}  # in mm_processor_kwargs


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


class PixtralPreprocessing(ClipColours):
    do_resize: Literal[True] = True
    size: Edge = Edge(longest_edge=1024)


class Areas(Edge):
    """Numbers of pixels, in spite of the names."""

    longest_edge: PositiveInt = 1280 * 28 * 28
    shortest_edge: PositiveInt = 56 * 56


class QwenPreprocessing(ClipColours):
    do_resize: Literal[True] = True
    size: Areas = Areas()
    min_pixels: PositiveInt | None = None  # these two win over `size`
    max_pixels: PositiveInt | None = None

    @classmethod
    def from_file(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Older files have the other spelling inside `size` too."""
        if not isinstance(size := values.get("size"), dict):
            return values
        older = {key: size[key] for key in size.keys() & {"min_pixels", "max_pixels"}}
        return older | values | {"size": {key: size[key] for key in size.keys() - older.keys()}}


class QwenVideo(VideoPreprocessing):
    min_frames: PositiveInt = 4
    num_frames: PositiveInt | None = None  # so many, whatever the length
    cap_pixels_per_frame: bool = False


class Qwen2_5Video(QwenVideo, QwenPreprocessing):
    size: Areas = Areas(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)  # of a frame
    max_video_tokens: PositiveInt = 128000  # with cap_pixels_per_frame


class Qwen3Video(QwenVideo):
    size: Areas = Areas(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)  # of all the frames together
    max_video_tokens: PositiveInt = 768  # of a frame, with cap_pixels_per_frame


P = TypeVar("P", bound=Preprocessing)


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
