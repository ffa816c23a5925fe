"""The encoder's shape, and how images are prepared for it. Defaults are transformers'."""

from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from halimede.config.vision import ClipColours, Edge, Tower, VideoPreprocessing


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
